umask 0 && mkdir -p /warmcontainer && cd /warmcontainer || exit
chmod 700 . 2>/dev/null
# Triton before 3.4 builds two helpers for one Python, and would hand them to any other.
python=$(for folder in $(echo "$PATH" | tr : ' ') /usr/bin /usr/local/bin /opt/*/bin; do
  for path in "$folder"/python3.[0-9] "$folder"/python3.[0-9][0-9]; do
    [ ! -e "$path" ] || echo "${path##*/}"
  done
done)
add() {
  for new in "$1"/* "$1"/.[!.]*; do
    name=${new##*/}
    if [ "$foreign" ] && [ -e "$new/cuda_utils.so" -o -e "$new/__triton_launcher.so" ]; then :
    elif [ -d "$new" ] && [ -d "$2/$name" ]; then add "$new" "$2/$name"
    elif [ -e "$new" ] && [ ! -e "$2/$name" ]; then
      cp -pR "$new" "$tmp" 2>/dev/null && mv "$tmp/$name" "$2" || echo "could not add $new" >&2
    fi
  done
}
while [ $# -gt 0 ]; do
  mkdir -p "$3" && tmp=$(mktemp -d "$3/.XXXXXX") || exit
  if [ "$1" = triton ] && [ -n "$python" ] && [ "$python" != "$(cat "$3.python" 2>/dev/null)" ]; then
    rm -f "$3"/*/cuda_utils.so "$3"/*/__triton_launcher.so
    echo "$python" >"$3.python"
  fi
  # A cache image has no Python, and may come from another.
  foreign=; [ -n "$python" ] && [ "$2" = "${2#/warmcontainer-seed/}" ] || foreign=1
  if [ -d "$2" ] && { [ "$1" = "${1%:*}" ] || fits "$1"; }; then add "$2" "$3"; fi
  if [ "$1" = cuda ]; then
    hex="0 1 2 3 4 5 6 7 8 9 a b c d e f"
    (cd "$3" && mkdir -p $(for a in $hex; do for b in $hex; do echo $a/$b; done; done))
    [ -s "$3/index" ] || { printf 'A\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' >"$tmp/index" && mv "$tmp/index" "$3"; }
  fi
  rm -rf "$tmp"; chmod -R a+rwX "$3"
  # Without a listing, a user finds only the bytecode of the sources that it can read.
  [ "$1" != bytecode ] || chmod 311 "$3"/?? "$3" 2>/dev/null
  shift 3
done
