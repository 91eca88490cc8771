"""The mixture-of-experts layer and its router, on one device."""
