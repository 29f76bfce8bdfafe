#!/bin/sh
# A node-problem-detector plugin: 0 is no problem, 1 a problem and 2 unknown. The output is the condition's message.
line=$(nodeagent status 2>/dev/null | sed -n 1p)
printf '%s\n' "${line:-nodeagent status gave no answer}"
case ${line%%:*} in
ready | no-gpu | starting | waiting | paused) exit 0 ;;
degraded | failed | reboot-required) exit 1 ;;
*) exit 2 ;;
esac
