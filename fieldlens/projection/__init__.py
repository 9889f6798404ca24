"""Sky coordinates: WCS headers, patches, cutouts and reprojection onto flat grids."""
