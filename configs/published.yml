# The papers' own figures, in percent. None of them was measured with this project.
# `mmplda report` shows one beside the runs whose network, method and data are those of its Config
# with its Options. A `Mean of` is over that many of a benchmark's settings. A `Source stage` is the
# score of the model that the config's rounds start from.
# Papers: DAFormer (CVPR 2022), HRDA (ECCV 2022), MIC (CVPR 2023), PLDA (ECCV 2024; its figures for
# other methods are its reruns or citations), CRST (ICCV 2019), VFM-UDA (2024), ALDI (TMLR 2025;
# its figures are of the checkpoint that is best on the target's labels), VFM-UDA++ (2025).
Models:
  - Name: baselines_gta2cs_daformer
    Config: configs/baselines/gta2cs_daformer.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: DAFormer, Metrics: {mIoU: 68.3}}
  - Name: baselines_gta2cs_hrda
    Config: configs/baselines/gta2cs_hrda.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: HRDA, Metrics: {mIoU: 73.8}}
  - Name: mic_gta2cs_mic
    Config: configs/mic/gta2cs_mic.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: MIC, Metrics: {mIoU: 75.9}}
      - {Paper: PLDA, Metrics: {mIoU: 74.8}}
  - Name: plda_gta2cs_mic
    Config: configs/plda/gta2cs_mic.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: PLDA, Metrics: {mIoU: 75.9}}
  - Name: baselines_synthia2cs_daformer
    Config: configs/baselines/synthia2cs_daformer.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: DAFormer, Metrics: {mIoU: 60.9}, Classes: {road: 84.5, sidewalk: 40.7, building: 88.4, wall: 41.5, fence: 6.5, pole: 50.0, traffic light: 55.0, traffic sign: 54.6, vegetation: 86.0, sky: 89.8, person: 73.2, rider: 48.2, car: 87.2, bus: 53.2, motorcycle: 53.9, bicycle: 61.7}}
  - Name: baselines_synthia2cs_hrda
    Config: configs/baselines/synthia2cs_hrda.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: HRDA, Metrics: {mIoU: 65.8}, Classes: {road: 85.2, sidewalk: 47.7, building: 88.8, wall: 49.5, fence: 4.8, pole: 57.2, traffic light: 65.7, traffic sign: 60.9, vegetation: 85.3, sky: 92.9, person: 79.4, rider: 52.8, car: 89.0, bus: 64.7, motorcycle: 63.9, bicycle: 64.9}}
  - Name: mic_synthia2cs_mic
    Config: configs/mic/synthia2cs_mic.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: MIC, Metrics: {mIoU: 67.3}}
      - {Paper: PLDA, Metrics: {mIoU: 67.0}, Classes: {road: 87.3, sidewalk: 52.9, building: 89.8, wall: 49.1, fence: 8.7, pole: 58.9, traffic light: 66.8, traffic sign: 61.3, vegetation: 86.4, sky: 94.5, person: 81.2, rider: 58.6, car: 89.2, bus: 57.3, motorcycle: 67.3, bicycle: 64.1}}
  - Name: plda_synthia2cs_mic
    Config: configs/plda/synthia2cs_mic.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: PLDA, Metrics: {mIoU: 67.9}, Classes: {road: 87.5, sidewalk: 54.8, building: 89.2, wall: 48.1, fence: 10.5, pole: 60.7, traffic light: 65.9, traffic sign: 65.5, vegetation: 84.4, sky: 93.5, person: 80.2, rider: 57.3, car: 89.9, bus: 65.5, motorcycle: 66.4, bicycle: 66.4}}
  - Name: mic_gta2cs_dinov2
    Config: configs/mic/gta2cs_dinov2.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: VFM-UDA, Metrics: {mIoU: 77.1}}
  - Name: mic_gta2cs_vfm_uda_pp
    Config: configs/mic/gta2cs_vfm_uda_pp.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: VFM-UDA++, Metrics: {mIoU: 79.8}}
  - Name: baselines_cs2foggy_sada
    Config: configs/baselines/cs2foggy_sada.py
    Metadata: {Training Data: CityscapesBoxes}
    Results:
      - {Paper: MIC, Metrics: {AP50: 44.0}}
  - Name: mic_cs2foggy_mic
    Config: configs/mic/cs2foggy_mic.py
    Metadata: {Training Data: CityscapesBoxes}
    Results:
      - {Paper: MIC, Metrics: {AP50: 47.6}}
  - Name: plda_cs2foggy_mic
    Config: configs/plda/cs2foggy_mic.py
    Metadata: {Training Data: CityscapesBoxes}
    Results:
      - {Paper: PLDA, Metrics: {AP50: 48.4}}
  - Name: aldi_cs2foggy_source_only
    Config: configs/aldi/cs2foggy_source_only.py
    Metadata: {Training Data: CityscapesBoxes}
    Results:
      - {Paper: ALDI, Metrics: {AP50: 59.1}}
  - Name: aldi_cs2foggy_aldi
    Config: configs/aldi/cs2foggy_aldi.py
    Metadata: {Training Data: CityscapesBoxes}
    Results:
      - {Paper: ALDI, Metrics: {AP50: 66.8}}
  - Name: baselines_officehome_sdat
    Config: configs/baselines/officehome_sdat.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 58.4}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 77.4}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 81.6}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 66.4}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 76.5}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 76.5}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 63.5}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 56.3}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 82.0}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 75.0}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 64.5}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 85.4}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 71.9}, Mean of: 12}
  - Name: plda_officehome_sdat
    Config: configs/plda/officehome_sdat.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 59.6}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 77.7}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 82.0}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 66.5}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 77.0}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 77.2}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 64.5}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 57.7}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 82.3}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 75.6}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 65.5}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 85.7}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 72.6}, Mean of: 12}
  - Name: mic_officehome_mic
    Config: configs/mic/officehome_mic.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 60.8}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 76.2}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 80.4}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 65.6}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 73.7}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 74.6}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 63.6}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 57.5}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 80.8}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 74.3}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 65.1}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 84.8}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 71.5}, Mean of: 12}
  - Name: plda_officehome_mic
    Config: configs/plda/officehome_mic.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 62.2}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 77.6}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 81.0}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 67.6}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 75.5}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 76.5}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 65.2}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 59.1}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 81.8}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 75.0}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 67.4}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 85.2}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 72.8}, Mean of: 12}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 64.6}, Options: {source_domain: Product, target_domain: Art, model.plda.ratio: 0}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 61.0}, Options: {source_domain: Art, target_domain: Clipart, model.plda.ratio: 0}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 81.2}, Options: {source_domain: Product, target_domain: Real_World, model.plda.ratio: 0}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 65.1}, Options: {source_domain: Product, target_domain: Art, model.plda.strategy: random}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 61.3}, Options: {source_domain: Art, target_domain: Clipart, model.plda.strategy: random}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 81.9}, Options: {source_domain: Product, target_domain: Real_World, model.plda.strategy: random}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 64.7}, Options: {source_domain: Product, target_domain: Art, model.plda.strategy: task_related}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 61.8}, Options: {source_domain: Art, target_domain: Clipart, model.plda.strategy: task_related}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 82.0}, Options: {source_domain: Product, target_domain: Real_World, model.plda.strategy: task_related}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 64.8}, Options: {source_domain: Product, target_domain: Art, model.plda.strategy: set_private}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 61.0}, Options: {source_domain: Art, target_domain: Clipart, model.plda.strategy: set_private}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 82.0}, Options: {source_domain: Product, target_domain: Real_World, model.plda.strategy: set_private}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 65.6}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 62.1}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 82.5}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 65.3}, Options: {source_domain: Product, target_domain: Art, model.plda.ratio: 0.1}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 64.5}, Options: {source_domain: Product, target_domain: Art, model.plda.ratio: 0.3}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 63.3}, Options: {source_domain: Product, target_domain: Art, model.plda.ratio: 0.4}}
      - {Paper: PLDA seed-0, Metrics: {accuracy: 62.9}, Options: {source_domain: Product, target_domain: Art, model.plda.ratio: 0.5}}
  - Name: mic_mix_officehome_mic
    Config: configs/mic/mix_officehome_mic.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 77.4}, Mean of: 12}
  - Name: plda_mix_officehome_mic
    Config: configs/plda/mix_officehome_mic.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 78.5}, Mean of: 12}
  - Name: mic_visda_mic
    Config: configs/mic/visda_mic.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: PLDA, Metrics: {mean_class_accuracy: 86.5}, Classes: {aeroplane: 96.7, bicycle: 81.9, bus: 82.4, car: 66.8, horse: 94.2, knife: 97.9, motorcycle: 89.5, person: 81.4, plant: 92.3, skateboard: 92.9, train: 89.5, truck: 51.8}}
  - Name: plda_visda_mic
    Config: configs/plda/visda_mic.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: PLDA, Metrics: {mean_class_accuracy: 87.4}, Classes: {aeroplane: 97.0, bicycle: 90.1, bus: 83.6, car: 70.8, horse: 95.7, knife: 96.2, motorcycle: 90.4, person: 83.1, plant: 92.3, skateboard: 95.3, train: 89.5, truck: 54.3}}
  - Name: mic_domainnet_mic
    Config: configs/mic/domainnet_mic.py
    Metadata: {Training Data: DomainNet}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 49.0}, Options: {source_domain: clipart, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 40.5}, Options: {source_domain: clipart, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 61.5}, Options: {source_domain: clipart, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 19.9}, Options: {source_domain: clipart, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 65.1}, Options: {source_domain: sketch, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 53.6}, Options: {source_domain: sketch, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 62.6}, Options: {source_domain: sketch, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 22.9}, Options: {source_domain: sketch, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 48.3}, Options: {source_domain: painting, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 43.8}, Options: {source_domain: painting, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 58.4}, Options: {source_domain: painting, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 21.2}, Options: {source_domain: painting, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 60.1}, Options: {source_domain: real, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 43.6}, Options: {source_domain: real, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 57.5}, Options: {source_domain: real, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 24.3}, Options: {source_domain: real, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 37.0}, Options: {source_domain: infograph, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 35.5}, Options: {source_domain: infograph, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 49.0}, Options: {source_domain: infograph, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 44.9}, Mean of: 19}
  - Name: plda_domainnet_mic
    Config: configs/plda/domainnet_mic.py
    Metadata: {Training Data: DomainNet}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 49.7}, Options: {source_domain: clipart, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 44.1}, Options: {source_domain: clipart, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 61.6}, Options: {source_domain: clipart, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 21.2}, Options: {source_domain: clipart, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 65.3}, Options: {source_domain: sketch, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 54.4}, Options: {source_domain: sketch, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 63.1}, Options: {source_domain: sketch, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 23.2}, Options: {source_domain: sketch, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 49.6}, Options: {source_domain: painting, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 44.2}, Options: {source_domain: painting, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 58.8}, Options: {source_domain: painting, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 21.2}, Options: {source_domain: painting, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 61.1}, Options: {source_domain: real, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 44.6}, Options: {source_domain: real, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 57.8}, Options: {source_domain: real, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 23.0}, Options: {source_domain: real, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 39.2}, Options: {source_domain: infograph, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 39.6}, Options: {source_domain: infograph, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 55.4}, Options: {source_domain: infograph, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 46.2}, Mean of: 19}
  - Name: crst_gta2cs_cbst
    Config: configs/crst/gta2cs_cbst.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 45.9}}
      - {Paper: CRST, Metrics: {mIoU: 33.8}, Source stage: true}
  - Name: crst_gta2cs_mrl2
    Config: configs/crst/gta2cs_mrl2.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 46.0}}
  - Name: crst_gta2cs_mrent
    Config: configs/crst/gta2cs_mrent.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 46.1}}
  - Name: crst_gta2cs_mrkld
    Config: configs/crst/gta2cs_mrkld.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 47.1}}
  - Name: crst_gta2cs_lrent
    Config: configs/crst/gta2cs_lrent.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 45.9}}
  - Name: crst_gta2cs_resnet38_cbst
    Config: configs/crst/gta2cs_resnet38_cbst.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 45.2}}
      - {Paper: CRST, Metrics: {mIoU: 35.4}, Source stage: true}
  - Name: crst_gta2cs_resnet38_mrl2
    Config: configs/crst/gta2cs_resnet38_mrl2.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 46.0}}
  - Name: crst_gta2cs_resnet38_mrent
    Config: configs/crst/gta2cs_resnet38_mrent.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 46.4}}
  - Name: crst_gta2cs_resnet38_mrkld
    Config: configs/crst/gta2cs_resnet38_mrkld.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 46.8}}
  - Name: crst_gta2cs_resnet38_lrent
    Config: configs/crst/gta2cs_resnet38_lrent.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 45.9}}
  - Name: crst_synthia2cs_cbst
    Config: configs/crst/synthia2cs_cbst.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 42.6}}
      - {Paper: CRST, Metrics: {mIoU: 34.9}, Source stage: true}
  - Name: crst_synthia2cs_mrl2
    Config: configs/crst/synthia2cs_mrl2.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 42.8}}
  - Name: crst_synthia2cs_mrent
    Config: configs/crst/synthia2cs_mrent.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 43.4}}
  - Name: crst_synthia2cs_mrkld
    Config: configs/crst/synthia2cs_mrkld.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 43.8}}
  - Name: crst_synthia2cs_lrent
    Config: configs/crst/synthia2cs_lrent.py
    Metadata: {Training Data: Synthia}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 42.7}}
  - Name: crst_visda_cbst
    Config: configs/crst/visda_cbst.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: CRST, Metrics: {mean_class_accuracy: 76.4}}
      - {Paper: CRST, Metrics: {mean_class_accuracy: 51.6}, Source stage: true}
  - Name: crst_visda_mrl2
    Config: configs/crst/visda_mrl2.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: CRST, Metrics: {mean_class_accuracy: 76.2}}
  - Name: crst_visda_mrent
    Config: configs/crst/visda_mrent.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: CRST, Metrics: {mean_class_accuracy: 76.2}}
  - Name: crst_visda_mrkld
    Config: configs/crst/visda_mrkld.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: CRST, Metrics: {mean_class_accuracy: 77.9}}
  - Name: crst_visda_lrent
    Config: configs/crst/visda_lrent.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: CRST, Metrics: {mean_class_accuracy: 76.6}}
  - Name: crst_visda_mrkld_lrent
    Config: configs/crst/visda_mrkld_lrent.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: CRST, Metrics: {mean_class_accuracy: 78.1}}
  - Name: crst_gta2cs_resnet38_mrkld_sp
    Config: configs/crst/gta2cs_resnet38_mrkld_sp.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 49.2}}
  - Name: crst_gta2cs_resnet38_mrkld_sp_mst
    Config: configs/crst/gta2cs_resnet38_mrkld_sp_mst.py
    Metadata: {Training Data: GTA}
    Results:
      - {Paper: CRST, Metrics: {mIoU: 49.8}}
  - Name: crst_office31_cbst
    Config: configs/crst/office31_cbst.py
    Metadata: {Training Data: Office31}
    Results:
      - {Paper: CRST, Metrics: {accuracy: 87.8}, Options: {source_domain: amazon, target_domain: webcam}}
      - {Paper: CRST, Metrics: {accuracy: 85.8}, Mean of: 6}
      - {Paper: CRST, Metrics: {accuracy: 68.4}, Options: {source_domain: amazon, target_domain: webcam}, Source stage: true}
      - {Paper: CRST, Metrics: {accuracy: 76.1}, Mean of: 6, Source stage: true}
  - Name: crst_office31_mrl2
    Config: configs/crst/office31_mrl2.py
    Metadata: {Training Data: Office31}
    Results:
      - {Paper: CRST, Metrics: {accuracy: 88.4}, Options: {source_domain: amazon, target_domain: webcam}}
      - {Paper: CRST, Metrics: {accuracy: 86.4}, Mean of: 6}
  - Name: crst_office31_mrent
    Config: configs/crst/office31_mrent.py
    Metadata: {Training Data: Office31}
    Results:
      - {Paper: CRST, Metrics: {accuracy: 88.0}, Options: {source_domain: amazon, target_domain: webcam}}
      - {Paper: CRST, Metrics: {accuracy: 86.4}, Mean of: 6}
  - Name: crst_office31_mrkld
    Config: configs/crst/office31_mrkld.py
    Metadata: {Training Data: Office31}
    Results:
      - {Paper: CRST, Metrics: {accuracy: 88.4}, Options: {source_domain: amazon, target_domain: webcam}}
      - {Paper: CRST, Metrics: {accuracy: 86.3}, Mean of: 6}
  - Name: crst_office31_lrent
    Config: configs/crst/office31_lrent.py
    Metadata: {Training Data: Office31}
    Results:
      - {Paper: CRST, Metrics: {accuracy: 88.6}, Options: {source_domain: amazon, target_domain: webcam}}
      - {Paper: CRST, Metrics: {accuracy: 86.6}, Mean of: 6}
  - Name: crst_office31_mrkld_lrent
    Config: configs/crst/office31_mrkld_lrent.py
    Metadata: {Training Data: Office31}
    Results:
      - {Paper: CRST, Metrics: {accuracy: 89.4}, Options: {source_domain: amazon, target_domain: webcam}}
      - {Paper: CRST, Metrics: {accuracy: 86.8}, Mean of: 6}
  - Name: baselines_office31_source_only
    Config: configs/baselines/office31_source_only.py
    Metadata: {Training Data: Office31}
    Results:
      - {Paper: CRST, Metrics: {accuracy: 68.4}, Options: {source_domain: amazon, target_domain: webcam}}
      - {Paper: CRST, Metrics: {accuracy: 76.1}, Mean of: 6}
  - Name: baselines_visda_source_only
    Config: configs/baselines/visda_source_only.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: CRST, Metrics: {mean_class_accuracy: 51.6}}
      - {Paper: PLDA, Metrics: {mean_class_accuracy: 52.4}, Classes: {aeroplane: 55.1, bicycle: 53.3, bus: 61.9, car: 59.1, horse: 80.6, knife: 17.9, motorcycle: 79.7, person: 31.2, plant: 81.0, skateboard: 26.5, train: 73.5, truck: 8.5}}
  - Name: baselines_officehome_source_only
    Config: configs/baselines/officehome_source_only.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 34.9}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 50.0}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 58.0}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 37.4}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 41.9}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 46.2}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 38.5}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 31.2}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 60.4}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 53.9}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 41.2}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 59.9}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 46.1}, Mean of: 12}
  - Name: baselines_officehome_cdan
    Config: configs/baselines/officehome_cdan.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 49.0}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 69.3}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 74.5}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 54.4}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 66.0}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 68.4}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 55.6}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 48.3}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 75.9}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 68.4}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 55.4}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 80.5}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 63.8}, Mean of: 12}
  - Name: baselines_officehome_mcc
    Config: configs/baselines/officehome_mcc.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 57.0}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 76.0}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 81.6}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 64.9}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 75.9}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 75.4}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 63.7}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 56.1}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 81.2}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 74.2}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 63.9}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 85.4}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 71.3}, Mean of: 12}
  - Name: baselines_officehome_fixmatch
    Config: configs/baselines/officehome_fixmatch.py
    Metadata: {Training Data: OfficeHome}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 51.8}, Options: {source_domain: Art, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 74.2}, Options: {source_domain: Art, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 80.1}, Options: {source_domain: Art, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 63.5}, Options: {source_domain: Clipart, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 73.8}, Options: {source_domain: Clipart, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 61.3}, Options: {source_domain: Clipart, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 64.7}, Options: {source_domain: Product, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 51.4}, Options: {source_domain: Product, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 80.0}, Options: {source_domain: Product, target_domain: Real_World}}
      - {Paper: PLDA, Metrics: {accuracy: 73.3}, Options: {source_domain: Real_World, target_domain: Art}}
      - {Paper: PLDA, Metrics: {accuracy: 56.8}, Options: {source_domain: Real_World, target_domain: Clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 81.7}, Options: {source_domain: Real_World, target_domain: Product}}
      - {Paper: PLDA, Metrics: {accuracy: 67.7}, Mean of: 12}
  - Name: baselines_visda_cdan
    Config: configs/baselines/visda_cdan.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: PLDA, Metrics: {mean_class_accuracy: 73.9}, Classes: {aeroplane: 85.2, bicycle: 66.9, bus: 83.0, car: 50.8, horse: 84.2, knife: 74.9, motorcycle: 88.1, person: 74.5, plant: 83.4, skateboard: 76.0, train: 81.9, truck: 38.0}}
  - Name: baselines_visda_mcc
    Config: configs/baselines/visda_mcc.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: PLDA, Metrics: {mean_class_accuracy: 78.8}, Classes: {aeroplane: 88.1, bicycle: 80.3, bus: 80.5, car: 71.5, horse: 90.1, knife: 93.2, motorcycle: 85.0, person: 71.6, plant: 89.4, skateboard: 73.8, train: 85.0, truck: 36.9}}
  - Name: baselines_visda_sdat
    Config: configs/baselines/visda_sdat.py
    Metadata: {Training Data: VisDA}
    Results:
      - {Paper: PLDA, Metrics: {mean_class_accuracy: 84.3}, Classes: {aeroplane: 95.8, bicycle: 85.5, bus: 76.9, car: 69.0, horse: 93.5, knife: 97.4, motorcycle: 88.5, person: 78.2, plant: 93.1, skateboard: 91.6, train: 86.3, truck: 55.3}}
  - Name: baselines_domainnet_cdan
    Config: configs/baselines/domainnet_cdan.py
    Metadata: {Training Data: DomainNet}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 44.9}, Options: {source_domain: clipart, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 38.9}, Options: {source_domain: clipart, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 56.0}, Options: {source_domain: clipart, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 20.6}, Options: {source_domain: clipart, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 56.0}, Options: {source_domain: sketch, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 45.3}, Options: {source_domain: sketch, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 54.9}, Options: {source_domain: sketch, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 20.7}, Options: {source_domain: sketch, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 44.1}, Options: {source_domain: painting, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 40.0}, Options: {source_domain: painting, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 57.2}, Options: {source_domain: painting, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 19.8}, Options: {source_domain: painting, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 55.8}, Options: {source_domain: real, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 42.3}, Options: {source_domain: real, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 53.2}, Options: {source_domain: real, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 24.4}, Options: {source_domain: real, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 31.6}, Options: {source_domain: infograph, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 29.3}, Options: {source_domain: infograph, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 43.6}, Options: {source_domain: infograph, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 41.0}, Mean of: 19}
  - Name: baselines_domainnet_sdat
    Config: configs/baselines/domainnet_sdat.py
    Metadata: {Training Data: DomainNet}
    Results:
      - {Paper: PLDA, Metrics: {accuracy: 47.2}, Options: {source_domain: clipart, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 41.5}, Options: {source_domain: clipart, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 57.5}, Options: {source_domain: clipart, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 22.0}, Options: {source_domain: clipart, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 58.7}, Options: {source_domain: sketch, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 48.1}, Options: {source_domain: sketch, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 57.1}, Options: {source_domain: sketch, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 21.8}, Options: {source_domain: sketch, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 47.5}, Options: {source_domain: painting, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 41.8}, Options: {source_domain: painting, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 58.0}, Options: {source_domain: painting, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 20.7}, Options: {source_domain: painting, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 56.7}, Options: {source_domain: real, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 43.9}, Options: {source_domain: real, target_domain: sketch}}
      - {Paper: PLDA, Metrics: {accuracy: 53.6}, Options: {source_domain: real, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 25.1}, Options: {source_domain: real, target_domain: infograph}}
      - {Paper: PLDA, Metrics: {accuracy: 33.9}, Options: {source_domain: infograph, target_domain: clipart}}
      - {Paper: PLDA, Metrics: {accuracy: 30.3}, Options: {source_domain: infograph, target_domain: painting}}
      - {Paper: PLDA, Metrics: {accuracy: 48.1}, Options: {source_domain: infograph, target_domain: real}}
      - {Paper: PLDA, Metrics: {accuracy: 42.8}, Mean of: 19}
