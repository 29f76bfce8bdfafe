# The stand-in packages, in three signed repositories under /srv/archive.
python3 /tmp/lab/packages/publish.py
