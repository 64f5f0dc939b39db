# mmengine.hub and `mmplda report` read this file. No trained models are published.
Import: [configs/published.yml]
