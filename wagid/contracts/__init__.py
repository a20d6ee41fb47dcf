"""What runtimes and device backends implement. Import these names from `wagid.hookspecs`."""
