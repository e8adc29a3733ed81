# Says whether a cache was made on this node's CPU and GPU models, and from this build.
# Its argument is KIND:KEY_FILE:BUILD. A cache image without that file is never taken.
cpu_field() { sed -n "/^\$/q; s/^$1[[:space:]]*: //p" /proc/cpuinfo; }
cpu=$(for name in 'model name' 'cpu family' model 'CPU implementer' 'CPU part'; do
  cpu_field "$name"
done | tr '\n' ' ')
gpu=$(sed -n 's/^Model:[[:space:]]*//p' /proc/driver/nvidia/gpus/*/information 2>/dev/null |
  sort -u | tr '\n' +)
fits() {
  key=${1#*:}
  [ -f "${key%:*}" ] || return
  while IFS== read -r field value; do
    case $field in
    cpu) [ "$value" = "${cpu% }" ] ;;
    gpu) [ "$value" = "${gpu%+}" ] ;;
    image) [ "$value" = "${key##*:}" ] ;;
    sources) false ;;
    esac || { echo "left out ${1%%:*}: it is for another $field" && return 1; }
  done <"${key%:*}"
}
