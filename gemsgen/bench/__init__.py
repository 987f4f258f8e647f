"""Times ops on a GPU beside their peers and the copy floor: the time that `copy_` takes for as many bytes."""
