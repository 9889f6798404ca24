"""Figures. Import the module that you need, since each one loads matplotlib."""
