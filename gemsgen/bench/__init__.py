"""Times ops on a GPU beside the copy floor and their peers."""
