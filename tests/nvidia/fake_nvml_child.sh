#!/bin/sh
# Stands in for the interpreter that runs NVML's children. Files beside it say how the driver behaves.
cd "${0%/*}" || exit
echo "${3##*.}" >> started

if [ "$3" = nodeagent.nvidia.nvml.watch_child ]; then
    [ ! -e no-watch ] || exit 1
    while read -r _; do
        while [ -e hang ] || [ -e hang-watch ]; do sleep 0.02; done
        cat survey.json
    done
else
    while [ -e hang ] || [ -e hang-survey ]; do sleep 0.02; done
    cat survey.json
fi
