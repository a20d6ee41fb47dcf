"""Pod volumes, and the directories through which guests see them."""
