"""The trained bundles that ship with Sextus, one to a folder."""
