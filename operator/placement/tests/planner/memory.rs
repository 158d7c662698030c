//! Which footprint rules a GPU out, and what a recent OOM does.

use warmset_core::Policy::{self, Fastest};
use warmset_core::{Footprint, Sizing};
use warmset_placement::{Job, Learner, Time};

use crate::builders::{
    GIB, LLAMA, NOW, QWEN, empty, footprint, holding, job, measured, outcomes, placed, running,
    sized, snapshot,
};

fn asking(context_length: Option<u64>, gpu_memory_bytes: Option<u64>) -> Job<'static> {
    let sizing = Sizing {
        context_length,
        gpu_memory_bytes,
    };
    Job {
        sizing,
        ..job(Policy::Residency)
    }
}

fn oom_on(gpus: &[&'static str], policy: Policy) -> Job<'static> {
    Job {
        oom_on: gpus.to_vec(),
        ..job(policy)
    }
}

#[test]
fn stated_memory_rules_gpus_out_before_any_measurement_and_overrides_one() {
    let gpus = [sized(empty("small"), 10), sized(empty("large"), 40)];
    assert_eq!(placed(&gpus, &[asking(None, Some(20 * GIB))]), ["large"]);
    let too_much = placed(&gpus, &[asking(None, Some(50 * GIB))]);
    assert!(too_much[0].contains("51200 MiB (the stated gpuMemory)"));

    let modest = snapshot(&gpus[..1], &[asking(None, Some(GIB))]);
    assert_eq!(outcomes(&modest, &measured(30)), ["small"]);
}

#[test]
fn each_job_is_fitted_with_its_own_context_length() {
    let mut learner = Learner::default();
    let model = Footprint {
        kv_bytes_per_token: 1 << 20,
        max_context_length: 32_768,
        sizing: asking(Some(32_768), None).sizing,
        ..footprint(4)
    };
    learner.measured("a", &LLAMA, model, NOW);
    let gpus = [sized(empty("small"), 10), sized(empty("large"), 40)];
    for (context_length, gpu) in [(None, "small"), (Some(16_384), "large")] {
        let snapshot = snapshot(&gpus, &[asking(context_length, None)]);
        assert_eq!(outcomes(&snapshot, &learner), [gpu]);
    }
}

#[test]
fn only_a_measurement_as_new_as_the_job_keeps_it_off_every_gpu() {
    let later = Job {
        created: NOW + Time::from_secs(1),
        ..job(Fastest)
    };
    let own = footprint(41);
    let refused = Job {
        footprint: Some(&own),
        ..later.clone()
    };
    let outcomes = outcomes(&snapshot(&[empty("gpu")], &[refused, later]), &measured(41));
    assert!(outcomes[0].contains("1 too small for the model"));
    assert_eq!(outcomes[1], "gpu");
}

#[test]
fn a_job_waits_for_a_busy_gpu_rather_than_take_one_that_had_an_oom_and_others_still_take_it() {
    let gpus = [
        holding("oom", "a", &[&LLAMA]),
        running(empty("busy"), "b", &QWEN),
    ];
    for policy in Policy::ALL.into_iter().filter(|&p| p != Policy::Custom) {
        let other = Job {
            model: &QWEN,
            ..job(policy)
        };
        let waits = "0 of 2 GPUs can take the job: 1 busy, \
                     1 passed over since the model ran out of memory there";
        let jobs = [oom_on(&["oom"], policy), other];
        assert_eq!(placed(&gpus, &jobs), [waits, "oom"], "{policy}");
    }
}

#[test]
fn a_gpu_that_had_an_oom_is_taken_when_the_model_fits_no_other() {
    let gpus = [empty("oom"), sized(empty("small"), 4)];
    let snapshot = snapshot(&gpus, &[oom_on(&["oom"], Fastest)]);
    assert_eq!(outcomes(&snapshot, &measured(8)), ["oom"]);
}

#[test]
fn a_large_fleets_shortlist_leaves_out_a_gpu_that_had_an_oom_too() {
    let mut gpus = vec![empty("cold"); 100];
    gpus.push(holding("oom", "a", &[&LLAMA]));
    assert_eq!(placed(&gpus, &[job(Fastest)]), ["oom"]);
    assert_eq!(placed(&gpus, &[oom_on(&["oom"], Fastest)]), ["cold"]);
}
