_base_ = "officehome_mic.py"

target_domain = ["Clipart", "Product"]
