"""The mathematics of Mitrovic et al.: features, their closed form, and weights."""
