from topdown.us.ppmf import export_ppmf

__all__ = ["export_ppmf"]
