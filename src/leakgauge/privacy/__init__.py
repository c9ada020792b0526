"""The trusted core: everything that the guarantee rests on."""
