"""Text, markup and plots of computed values. Nothing here refits or reads a problem."""
