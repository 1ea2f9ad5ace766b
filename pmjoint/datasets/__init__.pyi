from .masking import mask_causes
from .mayo import pbc
from .simulated import select_like, select_spec, sheikh, sheikh_spec
