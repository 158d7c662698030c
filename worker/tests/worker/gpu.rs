//! Choosing a GPU and surviving it, with the mock of the CUDA driver.

use std::fs;
use std::process::Command;

use serde_json::json;
use warmset_core::{Reason, Report};
use warmset_mocks::{cuda, library_dir};

use crate::plugin::{serve_command, start, work};
use crate::sandbox::{Batch, Sandbox, TINY, completion};

pub const OURS: &str = "GPU-0a0a0a0a-0a0a-0a0a-0a0a-0a0a0a0a0a0a";
pub const OTHER: &str = "GPU-1b1b1b1b-1b1b-1b1b-1b1b-1b1b1b1b1b1b";

/// One short request, since emulated kernels are slow.
fn batch_with_gpus(sandbox: &Sandbox, visible: &str, device: &str) -> Batch {
    (sandbox.batch(TINY).flag("--device", device))
        .lines(&[completion("a", &json!({"max_tokens": 2}))])
        .env("LD_LIBRARY_PATH", library_dir())
        .env(cuda::VISIBLE_DEVICES, visible)
}

pub fn serve_with_gpus(sandbox: &Sandbox, visible: &str) -> Command {
    let mut command = serve_command(sandbox, OURS);
    command
        .env("LD_LIBRARY_PATH", library_dir())
        .env(cuda::VISIBLE_DEVICES, visible);
    command
}

#[test]
fn auto_takes_a_gpu_if_there_is_one_and_says_what_it_took() {
    let sandbox = Sandbox::new();
    let launches = sandbox.path("launches");
    let auto = |visible| {
        batch_with_gpus(&sandbox, visible, "auto")
            .env(cuda::LAUNCH_LOG, &launches)
            .succeeds()
    };

    let without = auto("none");
    assert!(
        without.stderr.contains("using CPU") && !launches.exists(),
        "{}",
        without.stderr
    );
    let with = auto(OURS);
    assert!(!with.stderr.contains("using CPU"), "{}", with.stderr);
    assert_ne!(fs::read(&launches).unwrap(), b"");
    assert_eq!(with.text(0), without.text(0));
}

#[test]
fn a_gpu_that_was_asked_for_is_never_swapped_for_the_cpu() {
    let sandbox = Sandbox::new();
    batch_with_gpus(&sandbox, "none", "cuda:0").fails_with("cannot use cuda:0");
    batch_with_gpus(&sandbox, OURS, "cuda:1").fails_with("there is no GPU 1");
}

#[test]
fn a_batch_whose_gpu_fails_has_no_output() {
    let sandbox = Sandbox::new();
    (batch_with_gpus(&sandbox, OURS, "cuda:0").env(cuda::FAULT_AT_LAUNCH, "5"))
        .fails_with("context is lost");
    assert!(!sandbox.path("work/out.jsonl").exists());
}

#[test]
fn a_worker_whose_gpu_is_not_in_its_container_says_so_in_its_task_and_exits() {
    let sandbox = Sandbox::new();
    let (mut worker, mut plugin) = start(&sandbox, &mut serve_with_gpus(&sandbox, OTHER));
    let failure = plugin.run("task", work(TINY, &["hello"])).failure.unwrap();
    assert_eq!(failure.reason, Reason::WorkerNotStarted);
    assert!(
        failure.message.contains(OURS) && failure.message.contains(OTHER),
        "{failure}"
    );
    assert_eq!(worker.exit_status().code(), Some(1));
}

#[test]
fn a_poisoned_context_is_reported_and_then_the_worker_exits() {
    let sandbox = Sandbox::new();
    let mut command = serve_with_gpus(&sandbox, OURS);
    let (mut worker, mut plugin) = start(&sandbox, command.env(cuda::FAULT_AT_LAUNCH, "5"));
    plugin.assign("task", work(TINY, &["hello"]));
    let failure = plugin
        .wait_for("task", Report::is_finished)
        .failure
        .unwrap();
    assert_eq!(failure.reason, Reason::CudaContextLost);
    assert_eq!(plugin.residency, []);

    plugin.acknowledge("task");
    assert_eq!(worker.exit_status().code(), Some(1));
}

#[test]
fn a_gpu_that_hangs_as_it_is_opened_is_named_and_one_that_is_full_is_not_blamed() {
    let sandbox = Sandbox::new();
    let fault = sandbox.path("fault");
    std::fs::write(&fault, cuda::Fault::Wedged.text()).unwrap();
    let mut command = serve_with_gpus(&sandbox, OURS);
    let (_worker, mut plugin) = start(&sandbox, command.env(cuda::FAULT_FILES, &fault));
    assert!(plugin.next_pulse());

    let full = sandbox.path("full");
    std::fs::write(&full, cuda::Fault::Full.text()).unwrap();
    std::fs::rename(full, fault).unwrap();
    let failure = plugin.run("task", work(TINY, &["hello"])).failure.unwrap();
    assert_eq!(failure.reason, Reason::InsufficientGpuMemory);
}

#[test]
fn a_worker_says_while_it_waits_for_a_kernel_and_when_it_no_longer_does() {
    let sandbox = Sandbox::new();
    let fault = sandbox.path("fault");
    std::fs::write(&fault, cuda::Fault::Hang.text()).unwrap();
    let mut command = serve_with_gpus(&sandbox, OURS);
    let (_worker, mut plugin) = start(&sandbox, command.env(cuda::FAULT_FILES, &fault));
    plugin.assign("task", work(TINY, &["hello"]));
    while !plugin.next_pulse() {}
    std::fs::remove_file(fault).unwrap();
    while plugin.next_pulse() {}
}

#[test]
fn a_worker_whose_cancelled_work_does_not_stop_exits_and_costs_the_next_job_no_retry() {
    let sandbox = Sandbox::new();
    let fault = sandbox.path("fault");
    fs::write(&fault, cuda::Fault::Hang.text()).unwrap();
    let mut command = serve_with_gpus(&sandbox, OURS);
    let (mut worker, mut plugin) = start(&sandbox, command.env(cuda::FAULT_FILES, &fault));
    plugin.assign("deleted", work(TINY, &["hello"]));
    plugin.wait_for("deleted", |report| report.load_seconds.is_some());
    while !plugin.next_pulse() {}
    plugin.cancel("deleted");
    let failure = plugin.run("next", work(TINY, &["hello"])).failure.unwrap();
    assert_eq!(failure.reason, Reason::WorkerEvicted);
    assert_eq!(worker.exit_status().code(), Some(1));
}
