"""What generated ops need at run time. It is copied into each package and never imports gemsgen."""
