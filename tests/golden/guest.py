"""Reads what the agent has written in a lab guest."""

import base64
import io
import tarfile

RECORDS = "/var/lib/nodeagent"


def record_names(node):
    return node.out(f"cd {RECORDS} && ls *.json").split()


def bundle_members(node):
    """Write a bundle, and return each member's text by its name. A link is `{"link": TARGET}`."""
    node.run("nodeagent bundle --file /root/bundle.tar.gz")
    content = node.run("base64 /root/bundle.tar.gz").stdout
    members = {}
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(content))) as archive:
        for member in archive:
            if member.issym():
                members[member.name] = {"link": member.linkname}
            else:
                members[member.name] = archive.extractfile(member).read().decode()
    return members
