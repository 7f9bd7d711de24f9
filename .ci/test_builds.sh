# Sourced by .ci/native and .ci/wheels, whose builds for Windows share their objects through ccache.

# These builds are optimised less than a release, which saves most of their time.
quickly=(-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DMOE_ROLL_LOOPS=ON -DMOE_BATCH_SIZE=0)

has() { grep -qw "$1" /proc/cpuinfo; }
runnable='scalar;avx2' lacking=
if has avx_vnni; then runnable+=';avxvnni'; else lacking+=';avxvnni'; fi
if has avx512_vnni; then runnable+=';avx512'; else lacking+=';avx512'; fi
if has avx512_vnni && has avx512vbmi; then runnable+=';avx512vbmi'; else lacking+=';avx512vbmi'; fi
# Nor do they have kernels for x86 that this CPU could not run.
quickly_for_x86=("${quickly[@]}" "-DMOE_INSTRUCTION_SETS=$runnable")
