//! Compiles the mocks as shared libraries.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const KERNELS: &str = "../../../worker/engine/kernels";
const PROBE_KERNELS: &str = "../../../device-plugin/kernels";

fn main() {
    for sources in ["cuda", "nvml", KERNELS, PROBE_KERNELS] {
        println!("cargo::rerun-if-changed={sources}");
    }
    compile("cc", "libnvidia-ml.so.1", &["nvml/nvml.c"]);
    compile(
        "c++",
        "libcuda.so",
        &[
            "cuda/driver.cpp",
            "cuda/emulator.cpp",
            "cuda/kernels.cpp",
            "-std=c++17",
            "-Icuda",
            &format!("-I{KERNELS}"),
            &format!("-I{PROBE_KERNELS}"),
            "-Wno-unknown-pragmas",
            "-fno-strict-aliasing",
            "-fvisibility=hidden",
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
            // Test images hold no C++ library.
            "-static-libstdc++",
            "-static-libgcc",
        ],
    );
    fs::create_dir_all(out_dir().join("cublas")).expect("OUT_DIR can be written");
    compile(
        "c++",
        "cublas/libcublasLt.so.12",
        &[
            "cuda/cublas_lt.cpp",
            "-O3",
            "-std=c++17",
            "-fvisibility=hidden",
            &format!("-L{}", out_dir().display()),
            "-lcuda",
        ],
    );
}

fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("cargo sets OUT_DIR").into()
}

fn compile(compiler: &str, library: &str, arguments: &[&str]) {
    let status = Command::new(compiler)
        .args(["-O2", "-Wall", "-shared", "-fPIC", "-o"])
        .arg(out_dir().join(library))
        .args(arguments)
        .status()
        .unwrap_or_else(|error| panic!("cannot run {compiler} ({error}); install gcc and g++"));
    assert!(status.success(), "{compiler} could not build {library}");
}
