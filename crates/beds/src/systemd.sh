#!/usr/bin/env bash
# Boots systemd as a machine's PID 1, with an empty dpkg database and no unit except the journal.
set -euo pipefail
(($$ == 1)) || { echo "systemd.sh: must run as PID 1 of a test machine" >&2 && exit 1; }

mkdir -p /run/own/usr/{upper,work} /run/own/{units,dev} /var/lib/dpkg/{info,updates}
mount -t overlay -o lowerdir=/usr,upperdir=/run/own/usr/upper,workdir=/run/own/usr/work own /usr
touch /var/lib/dpkg/status
rm -f /usr/sbin/policy-rc.d /etc/dpkg/dpkg.cfg.d/*

# The distribution's units would reconfigure the real machine and clean its /tmp.
cp /usr/lib/systemd/system/systemd-journald.{service,socket} /run/own/units
for target in sysinit basic multi-user network-online; do
    printf '[Unit]\nDefaultDependencies=no\nWants=systemd-journald.service\n' >"/run/own/units/$target.target"
done
mount --bind /run/own/units /usr/lib/systemd/system
for path in /etc/systemd /usr/lib/systemd/system-generators; do
    mount -t tmpfs own "$path"
done

for device in null zero random urandom; do
    touch "/run/own/dev/$device"
    mount --bind "/dev/$device" "/run/own/dev/$device"
done
mount --rbind /run/own/dev /dev
# Only the network sysctls are namespaced, so all others are made read-only.
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
mount -o remount,bind,ro /sys

exec setpriv --bounding-set -sys_module,-sys_boot,-sys_time \
    env container=test /usr/lib/systemd/systemd --unit multi-user.target
