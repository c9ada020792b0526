"""Files and tables to records; generated and public text."""
