//! llama.cpp, built here for this processor. Packaged builds leave out its vector instructions.

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result};
use serde_json::Value;

use super::engine::Workload;
use crate::process::{Run, cmd};
use crate::{conda, paths, progress};

/// Its source package holds all of llama.cpp.
pub(super) const SOURCE: &str = "llama-cpp-python==0.3.38";

/// What llama.cpp's build and its converter need.
const TOOLS: [&str; 6] = [
    "cmake",
    "make",
    "pip",
    "pytorch-cpu=2",
    "sentencepiece",
    "transformers=5",
];

pub(super) struct LlamaCpp {
    source: PathBuf,
    python: PathBuf,
}

/// One model's weights, as each side reads them.
pub(super) struct Model {
    pub safetensors: PathBuf,
    gguf: PathBuf,
}

impl LlamaCpp {
    pub(super) fn build() -> Result<Self> {
        let tools = conda::environment("bench", &TOOLS)?.join("bin");
        let (python, cmake) = (tools.join("python"), tools.join("cmake"));
        let folder = paths::work("llama.cpp");
        let source = folder.join("vendor/llama.cpp");
        let build = || {
            cmd!(python, "-m", "pip", "download", SOURCE, "--dest", folder)
                .args(["--no-deps", "--no-binary=llama-cpp-python"])
                .quietly()?;
            let archive = format!("{}.tar.gz", SOURCE.replace('-', "_").replace("==", "-"));
            cmd!("tar", "-xf", archive, "--strip-components=1")
                .current_dir(&folder)
                .quietly()?;
            cmd!(
                cmake,
                "-B",
                "build",
                "-DCMAKE_BUILD_TYPE=Release",
                "-DGGML_NATIVE=ON"
            )
            .arg(format!(
                "-DCMAKE_MAKE_PROGRAM={}",
                tools.join("make").display()
            ))
            .args(
                [
                    "OPENSSL",
                    "BUILD_TESTS",
                    "BUILD_EXAMPLES",
                    "BUILD_SERVER",
                    "BUILD_APP",
                ]
                .map(|off| format!("-DLLAMA_{off}=OFF")),
            )
            .current_dir(&source)
            .quietly()?;
            cmd!(cmake, "--build", "build", "--target", "llama-batched-bench")
                .arg(format!("-j{}", thread::available_parallelism()?))
                .current_dir(&source)
                .quietly()
        };
        // A native build belongs to the processor that it was made on.
        let processor = cmd!("grep", "-m1", "-E", "^(flags|Features)", "/proc/cpuinfo").read()?;
        paths::cached(&folder, &format!("{SOURCE} {processor}"), || {
            progress::silent_step("Building llama.cpp", build)
        })?;
        Ok(Self { source, python })
    }

    /// Downloads a model, and converts it to BF16 GGUF with llama.cpp's own converter.
    pub(super) fn fetch_and_convert(&self, name: &str) -> Result<Model> {
        let folder = paths::work("bench-models").join(name);
        let model = Model {
            safetensors: folder.join("safetensors"),
            gguf: folder.join("bf16.gguf"),
        };
        let prepare = || {
            cmd!(
                self.python.with_file_name("hf"),
                "download",
                name,
                "--local-dir",
                model.safetensors
            )
            .args([
                "config.json",
                "tokenizer.json",
                "tokenizer_config.json",
                "model.safetensors",
            ])
            .quietly()?;
            cmd!(
                self.python,
                self.source.join("convert_hf_to_gguf.py"),
                model.safetensors
            )
            .args(["--outtype=bf16", "--outfile"])
            .arg(&model.gguf)
            .quietly()
        };
        paths::cached(&folder, SOURCE, || {
            progress::silent_step(&format!("Fetching {name}"), prepare)
        })?;
        Ok(model)
    }

    pub(super) fn tokens_per_second(
        &self,
        model: &Model,
        workload: &Workload,
        threads: usize,
        flash_attention: &str,
    ) -> Result<f64> {
        let mut command =
            std::process::Command::new(self.source.join("build/bin/llama-batched-bench"));
        command.arg("-m").arg(&model.gguf);
        command.args([
            "-c",
            "4096",
            "-fa",
            flash_attention,
            "--output-format",
            "jsonl",
        ]);
        for (flag, value) in [
            ("-t", threads.to_string()),
            ("-tb", threads.to_string()),
            ("-npl", workload.sequences.to_string()),
            ("-npp", workload.prompt_tokens.to_string()),
            ("-ntg", workload.answer_tokens.max(1).to_string()),
        ] {
            command.args([flag, &value]);
        }
        let output = command.read()?;
        let field = if workload.answer_tokens == 0 {
            "speed_pp"
        } else {
            "speed_tg"
        };
        let rate = |line| serde_json::from_str::<Value>(line).ok()?[field].as_f64();
        output
            .lines()
            .find_map(rate)
            .with_context(|| format!("no {field} in {output}"))
    }
}
