umask 0 && mkdir -p /warmcontainer && cd /warmcontainer || exit
chmod 700 . 2>/dev/null
add() {
  for new in "$1"/* "$1"/.[!.]*; do
    name=${new##*/}
    if [ -d "$new" ] && [ -d "$2/$name" ]; then add "$new" "$2/$name"
    elif [ -e "$new" ] && [ ! -e "$2/$name" ]; then
      cp -pR "$new" "$tmp" 2>/dev/null && mv "$tmp/$name" "$2" || echo "could not add $new" >&2
    fi
  done
}
while [ $# -gt 0 ]; do
  mkdir -p "$3" && tmp=$(mktemp -d "$3/.XXXXXX") || exit
  [ ! -d "$2" ] || add "$2" "$3"
  if [ "$1" = cuda ]; then
    hex="0 1 2 3 4 5 6 7 8 9 a b c d e f"
    (cd "$3" && mkdir -p $(for a in $hex; do for b in $hex; do echo $a/$b; done; done))
    [ -s "$3/index" ] || { printf 'A\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' >"$tmp/index" && mv "$tmp/index" "$3"; }
  fi
  rm -rf "$tmp"; chmod -R a+rwX "$3"; shift 3
done
