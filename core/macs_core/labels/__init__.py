"""From whatever an annotator saved to one explicit form: 255 membrane, 0 not, 128 not judged.

`inks` sorts a file's pixels into a few paints. `inference` works out what each paint means, once
for all the files of a source, by where it lies in the image (`evidence`). An `encoding` then turns
paints into a label, and `checks` refuses a label that its image contradicts. `reading` runs these
steps in order.
"""
