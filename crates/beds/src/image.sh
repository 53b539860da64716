#!/usr/bin/env bash
# Writes the root filesystem of a test image to a tar archive. Its web server returns the container's hostname and the
# client's address.
#
#   image.sh ARCHIVE [--resolvers]
#
# With --resolvers the image also has lookup-glibc and lookup-musl, which print the addresses of a name.
set -euo pipefail
root=$(mktemp -d)
trap 'rm -r "$root"' EXIT
mkdir -p "$root"/{bin,tmp,www/cgi-bin}
cp /bin/busybox "$root/bin"
for name in chmod hostname httpd mkdir nc sh sleep wget; do
    ln -s busybox "$root/bin/$name"
done

cat >"$root/www/cgi-bin/who" <<'EOF'
#!/bin/sh
printf 'Content-Type: text/plain\r\n\r\n%s %s\n' "$(hostname)" "$REMOTE_ADDR"
EOF

# serve [ADDRESS:PORT]. On SIGTERM it stops accepting connections at once, and exits a second later.
cat >"$root/bin/serve" <<'EOF'
#!/bin/sh
httpd -f -p "${1-0.0.0.0:80}" -h /www &
trap 'kill $!; sleep 1; exit' TERM
wait
EOF

chmod +x "$root/www/cgi-bin/who" "$root/bin/serve"
if [[ ${2-} == --resolvers ]]; then
    for library in glibc:cc musl:musl-gcc; do
        "${library#*:}" -static -s -Wall -Wextra -Werror -o "$root/bin/lookup-${library%:*}" "$(dirname "$0")/lookup.c"
    done
fi
tar --create --file "$1" --directory "$root" .
