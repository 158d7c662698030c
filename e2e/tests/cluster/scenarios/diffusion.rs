//! `examples/diffusers` as it is written, on real pipelines with small seeded weights.
//!
//! Only `cargo xtask diffusion` runs these.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{
    Fault, Kubectl, Pvc, Tenant, assert_mentions, repository_file, run_program, text,
};

const SCRIPT: &str = "e2e/xtask/assets/diffusion.py";
const PYTHON_VARIABLE: &str = "WARMSET_TEST_DIFFUSERS_PYTHON";

pub fn is_asked_for() -> bool {
    env::var_os(PYTHON_VARIABLE).is_some()
}

pub fn images_are_those_of_diffusers_itself(tenant: &Tenant) {
    let setup = Setup::create(tenant);
    let models = Pvc::shared(tenant, "models");
    models.copy(&setup.path("image"), "stable-diffusion-v1-5");
    let small = json!({"num_inference_steps": 3, "size": "96x64"});
    let mut bodies = example_bodies("images", &small);
    bodies.push(json!({"prompt": "A cat", "size": "100x100"}));
    let lines = setup.run("images", &example("images.yaml"), &bodies);

    let arguments = [
        json!({"prompt": "A lighthouse at dawn", "num_images_per_prompt": 2}),
        json!({"prompt": "A fox in snow", "negative_prompt": "blurry", "guidance_scale": 6}),
    ];
    for (seed, (mut arguments, line)) in (1..).zip(arguments.into_iter().zip(&lines)) {
        let images = line["body"]["data"].as_array().unwrap();
        assert!(images.iter().all(|image| image["b64_json"].is_null()));
        let files: Vec<_> = images.iter().map(|image| setup.fetch(image)).collect();
        extend(
            &mut arguments,
            &json!({"width": 96, "height": 64, "num_inference_steps": 3}),
        );
        assert_eq!(setup.distance("image", &arguments, seed, &files), "0.0");
        assert_ne!(setup.distance("image", &arguments, seed + 1, &files), "0.0");
    }
    assert_eq!(lines[2]["status_code"], 400);
    assert_mentions(
        text(&lines[2]["body"]["error"]["message"]),
        "multiples of 8",
    );

    let log = setup.log();
    assert_mentions(&log, "step 3 of 3");
    assert!(!log.contains("lighthouse"), "{log}");
}

pub fn a_video_plays_and_shows_the_frames_of_diffusers_itself(tenant: &Tenant) {
    let setup = Setup::create(tenant);
    let (model, folder) = tenant.repository("video");
    fs::remove_dir(&folder).unwrap();
    let copy = setup.path("video");
    run_program("cp", &["-r", as_str(&copy), as_str(&folder)]);
    let job = example("video.yaml").replace("hf://Wan-AI/Wan2.1-T2V-1.3B-Diffusers", &model);
    let small = json!({"num_inference_steps": 3, "size": "64x48", "fps": 4});
    let mut bodies = example_bodies("video", &small);
    // Only the pipeline knows that this is wrong, and so the video fails after it was accepted.
    bodies.push(json!({"prompt": "A cat", "size": "40x40"}));
    let lines = setup.run("video", &job, &bodies);

    assert_eq!(lines[0]["body"]["status"], "completed");
    let file = setup.fetch(&lines[0]["body"]);
    let entries = "stream=codec_name,width,height,r_frame_rate,nb_read_frames";
    let options = ["-count_frames", "-of", "csv=p=0", "-show_entries", entries];
    let ffprobe = python().with_file_name("ffprobe");
    let stream = run_program(as_str(&ffprobe), &[&options[..], &[&file]].concat());
    assert_eq!(stream, "h264,64,48,4/1,17");

    let arguments = json!({
        "prompt": "Waves break on a rocky shore",
        "width": 64, "height": 48, "num_frames": 17, "num_inference_steps": 3,
    });
    let files = [file];
    let [own, other] = [1, 2].map(|seed| setup.distance("video", &arguments, seed, &files));
    let [own, other]: [f64; 2] = [own, other].map(|distance| distance.parse().unwrap());
    assert!(
        own < other / 3.0,
        "{own} from its seed, {other} from another"
    );
    assert_mentions(&lines[1].to_string(), "divisible by 16");
}

/// The example's runtime, a PVC for its jobs' files, and the seeded pipelines on this machine.
struct Setup<'a> {
    tenant: &'a Tenant,
    data: Pvc,
    folder: TempDir,
    _runtime: Fault,
}

impl<'a> Setup<'a> {
    fn create(tenant: &'a Tenant) -> Self {
        let runtime = example("runtime.yaml")
            .replace(
                "example.com/diffusers-server:1",
                "localhost/diffusers-server:conda",
            )
            .replace("memory: 32Gi", "memory: 3Gi");
        tenant.kubectl.apply_text(&runtime).unwrap();
        let delete = || drop(Kubectl::system().run(&["delete", "inferenceruntime", "diffusers"]));
        let setup = Self {
            tenant,
            _runtime: Fault::until_dropped(delete),
            data: Pvc::shared(tenant, "data"),
            folder: tempfile::tempdir().unwrap(),
        };
        script(&["make", as_str(setup.folder.path())]);
        setup
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs an example's job on these bodies, and returns each line's response.
    fn run(&self, name: &str, job: &str, bodies: &[Value]) -> Vec<Value> {
        let mut line = example_lines(name).remove(0);
        let input = bodies.iter().enumerate().map(|(index, body)| {
            extend(
                &mut line,
                &json!({"custom_id": index.to_string(), "body": body}),
            );
            line.to_string()
        });
        let input = input.collect::<Vec<_>>().join("\n");
        self.data.write(&format!("{name}.jsonl"), &input);
        let job = format!("{job}  maxFailedPercent: 50\n");
        self.tenant.kubectl.apply_text(&job).unwrap();
        let job = self.tenant.succeeded(name);
        assert_eq!(job.status["requests"]["failed"], 1, "{:#}", job.status);
        let output = self.data.read(&format!("{name}-out.jsonl")).unwrap();
        let lines = parse(&output).into_iter();
        lines.map(|mut line| line["response"].take()).collect()
    }

    /// Copies the file that an image or a video names to this machine.
    fn fetch(&self, made: &Value) -> String {
        let path = text(&made["url"]).strip_prefix("pvc://data/").unwrap();
        let copy = self.path(&path.replace('/', "-"));
        self.data.fetch(path, &copy);
        as_str(&copy).to_owned()
    }

    /// How far the files are from what diffusers makes on this machine, in levels of a pixel.
    fn distance(&self, pipeline: &str, arguments: &Value, seed: u32, files: &[String]) -> String {
        let (pipeline, arguments, seed) =
            (self.path(pipeline), arguments.to_string(), seed.to_string());
        let mut words = vec!["compare", as_str(&pipeline), &arguments, &seed];
        words.extend(files.iter().map(String::as_str));
        script(&words)
    }

    fn log(&self) -> String {
        let workers = "--selector=app.kubernetes.io/component=worker";
        self.tenant.kubectl.run(&["logs", "--tail=-1", workers])
    }
}

fn example(file: &str) -> String {
    fs::read_to_string(repository_file(&format!("examples/diffusers/{file}"))).unwrap()
}

fn example_lines(name: &str) -> Vec<Value> {
    parse(&example(&format!("{name}.jsonl")))
}

fn example_bodies(name: &str, changes: &Value) -> Vec<Value> {
    let bodies = example_lines(name).into_iter().map(|mut line| {
        extend(&mut line["body"], changes);
        line["body"].take()
    });
    bodies.collect()
}

fn parse(lines: &str) -> Vec<Value> {
    let lines = lines.lines().map(serde_json::from_str);
    lines.collect::<Result<_, _>>().unwrap()
}

fn extend(object: &mut Value, fields: &Value) {
    let fields = fields.as_object().unwrap().clone();
    object.as_object_mut().unwrap().extend(fields);
}

fn script(arguments: &[&str]) -> String {
    let script = repository_file(SCRIPT);
    run_program(as_str(&python()), &[&[&script[..]], arguments].concat())
}

fn python() -> PathBuf {
    let python = env::var_os(PYTHON_VARIABLE);
    python.expect("run `cargo xtask diffusion`").into()
}

fn as_str(path: &Path) -> &str {
    path.to_str().unwrap()
}
