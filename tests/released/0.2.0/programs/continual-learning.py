from pathlib import Path

from PIL import Image

import growkit
from growkit import recipes

for task, shade in (("dark", 120), ("bright", 250)):
    for name, colour in (("red", (shade, 0, 0)), ("blue", (0, 0, shade))):
        Path("photos", task, name).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (16, 16), colour).save(f"photos/{task}/{name}/{number}.png")

result = recipes.run("folders", "runs/demo", data_dir="photos", model="mlp", image_size=8, epochs=5)

model = growkit.load("runs/demo/model.safetensors")
for images, labels in recipes.load_test_sets("runs/demo"):
    print((model(images).argmax(1) == labels).float().mean())
