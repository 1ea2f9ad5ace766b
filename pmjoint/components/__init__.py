"""The declarative parts of a model. They describe; ``pmjoint.build`` turns them into PyMC."""
