//! The device plugin's end of a worker's socket, driven by a test.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use warmset_core::{Failure, ModelUri, Parameters, Reason, Report, ResidentModel, Work};
use warmset_wire::{Device, Environment, PROTOCOL, TaskId, ToPlugin, ToWorker};

use crate::sandbox::{DEADLINE, Process, Sandbox, eventually};

/// `warmset-worker serve`, as kubelet starts it on a list of devices.
pub fn serve_command(sandbox: &Sandbox, devices: &str) -> Command {
    let environment = Environment {
        devices: Device::parse_list(devices).unwrap(),
        socket: sandbox.path("plugin.sock"),
        cache_dir: sandbox.path("cache"),
        lock_file: sandbox.path("device.lock"),
    };
    File::create(&environment.lock_file).unwrap();
    for index in 1..environment.devices.len() {
        File::create(sandbox.path(&Environment::lock_file_name(index))).unwrap();
    }
    let mut command = sandbox.worker();
    command.arg("serve").envs(environment.variables());
    command.stderr(File::create(sandbox.path("worker.log")).unwrap());
    command
}

/// Starts a worker and waits for it to connect.
pub fn start(sandbox: &Sandbox, command: &mut Command) -> (Process, Plugin) {
    (Process(command.spawn().unwrap()), Plugin::accept(sandbox))
}

pub fn start_on_cpu(sandbox: &Sandbox) -> (Process, Plugin) {
    start(sandbox, &mut serve_command(sandbox, "cpu"))
}

/// Greedy answers of at most 8 tokens.
pub fn work(model: &str, prompts: &[&str]) -> Work {
    Work {
        prompts: prompts.iter().map(|&prompt| prompt.to_owned()).collect(),
        parameters: Parameters {
            max_tokens: Some(8),
            temperature: Some(0.0),
            ..Parameters::default()
        },
        ..Work::load(model.parse::<ModelUri>().unwrap())
    }
}

/// One connection. Dropping it is the plugin's death, and takes the socket away.
pub struct Plugin {
    stream: BufReader<UnixStream>,
    /// The tasks that the worker's greeting listed.
    pub held: Vec<String>,
    /// The latest that the worker reported.
    pub residency: Vec<ResidentModel>,
    /// What each assignment says.
    pub max_resident_models: u32,
}

impl Plugin {
    pub fn accept(sandbox: &Sandbox) -> Self {
        let socket = sandbox.path("plugin.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (stream, _) = eventually(|| listener.accept().ok());
        fs::remove_file(socket).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();

        let mut stream = BufReader::new(stream);
        let ToPlugin::Hello { tasks, .. } = warmset_wire::read(&mut stream).unwrap() else {
            panic!("the worker did not open with a greeting");
        };
        let held = tasks.into_iter().map(|task| task.0).collect();
        let mut plugin = Self {
            stream,
            held,
            residency: Vec::new(),
            max_resident_models: 3,
        };
        plugin.send(&ToWorker::Welcome { protocol: PROTOCOL });
        plugin
    }

    pub fn assign(&mut self, task: &str, work: Work) {
        self.send(&ToWorker::Assign {
            task: TaskId(task.into()),
            work,
            max_resident_models: self.max_resident_models,
        });
    }

    pub fn cancel(&mut self, task: &str) {
        self.send(&ToWorker::Cancel {
            task: TaskId(task.into()),
        });
    }

    pub fn stop(&mut self, task: &str) {
        self.send(&ToWorker::Stop {
            task: TaskId(task.into()),
            failure: Failure::new(Reason::Preempted, "preempted"),
        });
    }

    pub fn acknowledge(&mut self, task: &str) {
        self.send(&ToWorker::Acknowledge {
            task: TaskId(task.into()),
        });
    }

    /// Reads up to the first report of `task` that is `wanted`.
    pub fn wait_for(&mut self, task: &str, wanted: impl Fn(&Report) -> bool) -> Report {
        loop {
            match warmset_wire::read(&mut self.stream).unwrap() {
                ToPlugin::Report { task: id, report } if id.0 == task && wanted(&report) => {
                    return report;
                }
                ToPlugin::Report { task, report } => {
                    assert!(!report.is_finished(), "{task} ended: {report:?}");
                }
                ToPlugin::Residency { models, .. } => self.residency = models,
                ToPlugin::Pulse { .. } => {}
                ToPlugin::Hello { .. } => panic!("the worker greeted twice"),
            }
        }
    }

    /// Reads up to the end of any task.
    pub fn next_finished(&mut self) -> (String, Report) {
        loop {
            if let ToPlugin::Report { task, report } = warmset_wire::read(&mut self.stream).unwrap()
                && report.is_finished()
            {
                return (task.0, report);
            }
        }
    }

    pub fn wait_for_pulse(&mut self) {
        self.next_pulse();
    }

    /// Whether it says that the worker waits for its device.
    pub fn next_pulse(&mut self) -> bool {
        loop {
            if let ToPlugin::Pulse { on_device } = warmset_wire::read(&mut self.stream).unwrap() {
                return on_device;
            }
        }
    }

    /// Takes a task from its assignment to its acknowledgement.
    pub fn run(&mut self, task: &str, work: Work) -> Report {
        self.assign(task, work);
        let report = self.wait_for(task, Report::is_finished);
        self.acknowledge(task);
        report
    }

    pub fn send(&mut self, message: &ToWorker) {
        warmset_wire::write(self.stream.get_mut(), message).unwrap();
    }
}
