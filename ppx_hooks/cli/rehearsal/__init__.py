"""What ``ppx check`` puts into the script's process, and how it reads what that has seen."""
