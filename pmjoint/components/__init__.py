"""The declarative parts of a model. They describe; ``pmjoint.model`` turns them into PyMC."""
