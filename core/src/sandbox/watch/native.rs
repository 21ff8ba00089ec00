//! Recognises a build that asks the compiler for the processor or GPU of the machine that it runs on.

use memchr::memmem;

use super::Sighting;

/// The options of GCC, Clang, rustc, Intel's and NVIDIA's compilers, in lower case and without dashes.
const FOR_PROCESSOR: [&str; 6] = ["march", "mcpu", "mtune", "target-cpu", "target_cpu", "-tp"];
const FOR_GPU: [&str; 7] = [
    "-arch",
    "gpu-architecture",
    "gpu-arch",
    "offload-arch",
    "amdgpu-target",
    "cuda_architectures",
    "gpu_targets",
];

/// What the flags in a command line, a script or a build file ask about.
pub(crate) fn asked_in(text: &[u8]) -> Vec<Sighting> {
    let mut asked = Vec::new();
    for at in memmem::find_iter(text, b"native") {
        let before = text[at.saturating_sub(32)..at].to_ascii_lowercase();
        let Some(option) = before.strip_suffix(b"=").or(before.strip_suffix(b" ")) else {
            continue;
        };
        let is_one_of = |options: &[&str]| options.iter().any(|it| option.ends_with(it.as_bytes()));
        asked.extend(is_one_of(&FOR_PROCESSOR).then_some(Sighting::Processor));
        asked.extend(is_one_of(&FOR_GPU).then_some(Sighting::Gpu));
    }
    let has =
        |flags: &[&str]| flags.iter().any(|flag| memmem::find(text, flag.as_bytes()).is_some());
    asked.extend(has(&["-xHost", "-xhost", "-xHOST", "-tp=host"]).then_some(Sighting::Processor));
    asked.extend(has(&["-gpu=ccnative"]).then_some(Sighting::Gpu));
    asked
}

/// What a program asks about without any flag.
pub(super) fn asked_by(program: &str) -> Option<Sighting> {
    match program {
        "nvc" | "nvc++" | "nvfortran" | "pgcc" | "pgc++" | "pgfortran" | "zig" => {
            Some(Sighting::Processor)
        }
        "__nvcc_device_query" | "nvptx-arch" | "amdgpu-arch" | "offload-arch" => {
            Some(Sighting::Gpu)
        }
        _ => None,
    }
}

/// What a step asks about by looking at one of the kernel's own files.
pub(super) fn asked_at(path: &[u8]) -> Option<Sighting> {
    const OF_GPUS: [&str; 5] = [
        "/proc/driver/nvidia",
        "/dev/nvidia",
        "/dev/kfd",
        "/sys/class/kfd",
        "/sys/devices/virtual/kfd",
    ];
    match path {
        b"/proc/cpuinfo" => Some(Sighting::Processor),
        _ => {
            OF_GPUS.iter().any(|start| path.starts_with(start.as_bytes())).then_some(Sighting::Gpu)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_for_this_machine_are_told_from_the_word_native() {
        for text in ["cc -march=native", "-Ctarget-cpu=native", "icx -xHost a.c", "nvc -tp native"]
        {
            assert_eq!(asked_in(text.as_bytes()), [Sighting::Processor], "{text}");
        }
        for text in
            ["nvcc -arch native", "--offload-arch=native", "-DCMAKE_CUDA_ARCHITECTURES=native"]
        {
            assert_eq!(asked_in(text.as_bytes()), [Sighting::Gpu], "{text}");
        }
        for text in ["native", "cc -c aten/native/Conv.cpp -march=x86-64", "-DUSE=native"] {
            assert_eq!(asked_in(text.as_bytes()), [], "{text}");
        }
    }
}
