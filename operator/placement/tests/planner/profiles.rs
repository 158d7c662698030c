//! Workers that have more PVCs than a job needs.

use std::sync::LazyLock;

use warmset_core::Policy::{Fastest, LeastLoaded, Residency};
use warmset_core::Profile;
use warmset_placement::{Gpu, Job, Scope, Tenant, Worker, WorkerAge};

use crate::builders::{LLAMA, empty, holding, job, placed, running};

static WITH_PVC: LazyLock<Profile> = LazyLock::new(|| {
    let mut profile = Profile::default();
    profile.mount("data", true);
    profile
});

fn with_pvc(gpu: Gpu) -> Gpu {
    let worker = Worker::Usable(Tenant {
        namespace: "a",
        profile: &WITH_PVC,
    });
    Gpu { worker, ..gpu }
}

#[test]
fn a_worker_is_warm_for_the_jobs_that_it_covers_and_no_others() {
    for (policy, others) in [(Fastest, 1), (Fastest, 100), (Residency, 1)] {
        let mut gpus = vec![empty("empty"); others];
        gpus.extend(vec![holding("plain", "a", &[&LLAMA]); 8]);
        let needy = [Job {
            profile: &WITH_PVC,
            ..job(policy)
        }];
        assert_eq!(placed(&gpus, &needy), ["empty"]);
        gpus.push(with_pvc(holding("pvc", "a", &[&LLAMA])));
        assert_eq!(placed(&gpus, &needy), ["pvc"]);
        gpus.retain(|gpu| gpu.name != "plain");
        assert_eq!(placed(&gpus, &[job(policy)]), ["pvc"]);
    }
}

#[test]
fn a_job_that_may_start_no_worker_can_use_one_that_covers_it() {
    let confined = Job {
        scope: Scope::OwnWorkers,
        ..job(Fastest)
    };
    assert_eq!(placed(&[with_pvc(empty("pvc"))], &[confined]), ["pvc"]);
}

#[test]
fn until_a_worker_has_started_only_jobs_with_its_own_profile_queue_for_it() {
    let busy = "0 of 1 GPUs can take the job: 1 busy";
    for (worker_age, expected) in [(WorkerAge::New, "gpu"), (WorkerAge::Starting, busy)] {
        let gpu = Gpu {
            worker_age,
            ..with_pvc(running(empty("gpu"), "a", &LLAMA))
        };
        assert_eq!(placed(&[gpu], &[job(LeastLoaded)]), [expected]);
    }
    let needy = Job {
        profile: &WITH_PVC,
        ..job(LeastLoaded)
    };
    let jobs = [needy.clone(), needy, job(LeastLoaded)];
    assert_eq!(placed(&[empty("gpu")], &jobs), ["gpu", "gpu", busy]);
}
