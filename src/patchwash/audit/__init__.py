"""Cross defences with attacks, check the attacks, and write the report.

`run` is the way in. A classifier goes on to `classifiers`, whose campaigns fill `trials` and end in
`summary`; a detector goes on to `detectors.run`. All share `request`, `on_ray` and `report`.
"""
