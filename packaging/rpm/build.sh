#!/bin/sh
# build.sh TREE DIR VERSION RELEASE
set -eu
here=$(realpath "$(dirname "$0")")
"$here/../need.sh" rpmbuild:rpm file:file
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT
rpmbuild --quiet -bb --define "_topdir $top" --define "_dbpath $top/db" --define "_rpmdir $(realpath "$2")" \
    --define "tree $(realpath "$1")" --define "here $here" --define "packager $MAINTAINER" \
    --define "agent_version $3" --define "agent_release $4" \
    --define "date $(LC_ALL=C date -ud "@$SOURCE_DATE_EPOCH" '+%a %b %d %Y')" "$here/nodeagent.spec"
