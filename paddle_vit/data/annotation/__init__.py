"""The reader for annotation files: label lists, CSV, TSV and JSON Lines.

`image_index` resolves paths, `tables` parses text into cells, `columns` turns cells into rows of
file, label and split, and `annotation_file` joins these for one file. `class_names` names class
indices, `assembly` builds the splits, `consistency` compares a file with class directories, and
`discovery` selects the files.
"""
