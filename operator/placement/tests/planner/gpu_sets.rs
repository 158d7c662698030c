//! Which GPUs a worker with several gets, and what becomes of it as a unit.

use warmset_core::{Placement, Policy, Priority};
use warmset_placement::{
    Access, Assignment, Expression, Health, IdleState, Job, Mount, Outcome, Pvc, Resources,
    Snapshot, Warmth, WorkerAge, plan,
};

use crate::builders::{GIB, NOW, sized};
use crate::wide_builders::{
    add_busy_worker, add_worker, nodes, occupy, sets, sets_with, wide, with_heads,
};

fn assignment<'a>(mut snapshot: Snapshot<'a>, job: Job<'a>) -> Assignment {
    snapshot.jobs = vec![job];
    match plan(&snapshot, &with_heads(1, 8), NOW)
        .decisions
        .remove(0)
        .outcome
    {
        Outcome::Place(assignment) => assignment,
        other => panic!("{other:?}"),
    }
}

fn removals(snapshot: &Snapshot) -> Vec<usize> {
    Vec::from_iter(plan(snapshot, &with_heads(1, 8), NOW).removals)
}

fn memory(gib: u64) -> Resources {
    Resources {
        memory_bytes: gib * GIB,
        ..Resources::default()
    }
}

#[test]
fn every_policy_gives_a_whole_set_of_one_node_or_nothing() {
    let expression = Expression::compile("1").unwrap();
    for policy in Policy::ALL {
        let job = |namespace, gpus| Job {
            namespace,
            policy,
            expression: Some(&expression),
            ..wide(gpus)
        };
        let placed = sets(&nodes(&[3, 4, 3]), &[job("a", 4), job("b", 4)]);
        assert_eq!(placed, ["[3, 4, 5, 6]", "waits"], "{policy}");
    }
}

#[test]
fn the_policy_chooses_among_the_nodes() {
    let mut fleet = nodes(&[2, 2, 2]);
    for gpu in &mut fleet.gpus[2..4] {
        gpu.compute_capability = (9, 0);
    }
    let expression = Expression::compile("gpu.node == '2' ? 1 : 0").unwrap();
    for (policy, expected) in [(Policy::BestCompute, "[2, 3]"), (Policy::Custom, "[4, 5]")] {
        let expression = Some(&expression);
        assert_eq!(
            sets(
                &fleet,
                &[Job {
                    policy,
                    expression,
                    ..wide(2)
                }]
            ),
            [expected]
        );
    }
}

#[test]
fn a_set_has_one_product_and_only_gpus_that_are_usable_and_fit_their_share() {
    let mut fleet = nodes(&[6]);
    fleet.gpus[0].product = "H100";
    fleet.gpus[1].health = Health::Unhealthy;
    fleet.gpus[3] = sized(fleet.gpus[3].clone(), 24);
    let place = |gib, gpus| sets_with(&fleet, &[wide(gpus)], &with_heads(gib, 8)).remove(0);
    assert_eq!(place(60, 2), "[2, 4]");
    assert_eq!(place(90, 4), "[2, 3, 4, 5]");
    let refusal = place(100, 4);
    assert!(refusal.contains("4 too small for the model"), "{refusal}");
}

#[test]
fn pins_confine_the_whole_set() {
    let placement = Placement {
        gpus: ["1", "2", "3"].map(String::from).into(),
        ..Placement::default()
    };
    let pinned = Job {
        placement: Some(&placement),
        ..wide(2)
    };
    assert_eq!(sets(&nodes(&[2, 2]), &[pinned]), ["[2, 3]"]);
}

#[test]
fn a_warm_worker_goes_before_empty_gpus_and_serves_only_its_own_width() {
    let mut fleet = nodes(&[4, 4]);
    add_worker(&mut fleet, 6..8, "a");
    let warm = assignment(fleet.clone(), wide(2));
    assert_eq!((warm.gpus, warm.warmth), (vec![6, 7], Warmth::Warm));
    let wider = assignment(fleet, wide(4));
    assert_eq!(
        (wider.gpus, wider.warmth),
        (vec![0, 1, 2, 3], Warmth::NoWorker)
    );
}

#[test]
fn an_early_binding_policy_queues_behind_a_whole_worker() {
    let job = Job {
        policy: Policy::LeastLoaded,
        ..wide(2)
    };
    let placed = sets(&nodes(&[3]), &vec![job; 4]);
    assert_eq!(placed, ["[0, 1]", "[0, 1]", "[0, 1]", "waits"]);
}

#[test]
fn the_set_that_costs_the_fewest_gpus_their_workers_is_taken() {
    let mut fleet = nodes(&[8]);
    for gpus in [0..4, 4..5, 5..6] {
        add_worker(&mut fleet, gpus, "b");
    }
    assert_eq!(sets(&fleet, &[wide(2)]), ["[6, 7]"]);
    assert_eq!(sets(&fleet, &[wide(4)]), ["[4, 5, 6, 7]"]);
    assert_eq!(sets(&fleet, &[wide(6)]), ["[0, 1, 2, 3, 6, 7]"]);
}

#[test]
fn nvlink_decides_among_equal_sets_unless_kubelet_chooses() {
    let mut fleet = nodes(&[5]);
    occupy(&mut fleet, &[1], "b");
    for (gpu, peers) in [(0, &[1]), (1, &[0]), (2, &[4]), (4, &[2])] {
        fleet.gpus[gpu].nvlink_peers = peers;
    }
    let linked = assignment(fleet.clone(), wide(2));
    assert_eq!((linked.gpus, linked.alternatives), (vec![2, 4], vec![]));
    for gpu in &mut fleet.gpus {
        gpu.is_chosen_by_kubelet = true;
    }
    let shared = assignment(fleet, wide(2));
    assert_eq!(
        (shared.gpus, shared.alternatives),
        (vec![0, 2], vec![1, 3, 4])
    );
}

#[test]
fn a_narrow_job_replaces_a_wide_worker_last_and_then_ends_all_of_it() {
    // The larger fleet is searched through the index.
    for (policy, wide_nodes) in [
        (Policy::Fastest, 1),
        (Policy::Fastest, 40),
        (Policy::RoundRobin, 1),
    ] {
        let mut fleet = nodes(&[vec![2; wide_nodes], vec![1]].concat());
        let last = 2 * wide_nodes;
        for first in (0..last).step_by(2) {
            add_worker(&mut fleet, first..first + 2, "a");
        }
        add_worker(&mut fleet, last..last + 1, "b");
        assert_eq!(assignment(fleet, Job { policy, ..wide(1) }).gpus, [last]);
    }
    let mut fleet = nodes(&[2]);
    add_worker(&mut fleet, 0..2, "a");
    assert_eq!(
        sets(&fleet, &[wide(1), wide(2), wide(1)]),
        ["[0]", "waits", "waits"]
    );
}

#[test]
fn a_narrow_job_leaves_an_empty_node_whole() {
    for policy in [Policy::Fastest, Policy::LeastLoaded] {
        let mut fleet = nodes(&[2, 2]);
        occupy(&mut fleet, &[2], "b");
        assert_eq!(sets(&fleet, &[Job { policy, ..wide(1) }]), ["[3]"]);
    }
}

#[test]
fn a_new_wide_worker_keeps_its_turn_against_a_narrow_job() {
    let mut fleet = nodes(&[2]);
    add_worker(&mut fleet, 0..2, "a");
    for gpu in &mut fleet.gpus {
        gpu.worker_age = WorkerAge::New;
    }
    assert_eq!(sets(&fleet, &[wide(1), wide(2)]), ["waits", "[0, 1]"]);
}

#[test]
fn an_expired_wide_worker_is_removed_once_unless_a_job_takes_it() {
    let mut fleet = nodes(&[4]);
    add_worker(&mut fleet, 1..4, "a");
    for gpu in &mut fleet.gpus[1..] {
        gpu.idle_state = IdleState::Expired;
    }
    assert_eq!(removals(&fleet), [1]);
    fleet.jobs = vec![wide(3)];
    assert_eq!(removals(&fleet), [0; 0]);
}

#[test]
fn a_wide_workers_memory_counts_once_and_neighbours_make_room_for_it() {
    let needing = |gib, gpus| Job {
        requests: memory(gib),
        ..wide(gpus)
    };
    let mut fleet = nodes(&[6]);
    fleet.nodes[0].free = Some(memory(10));
    add_worker(&mut fleet, 0..2, "b");
    add_worker(&mut fleet, 2..4, "b");
    for gpu in &mut fleet.gpus[..4] {
        gpu.worker_size = memory(20);
    }
    assert_eq!(sets(&fleet, &[needing(10, 2)]), ["[4, 5]"]);
    assert_eq!(sets(&fleet, &[needing(30, 2)]), ["[0, 1]"]);
    fleet.jobs = vec![needing(50, 2)];
    assert_eq!(removals(&fleet), [2]);
    let refusal = sets_with(&fleet, &[needing(51, 2)], &with_heads(1, 8)).remove(0);
    assert!(refusal.contains("6 on a node with no room"), "{refusal}");
}

#[test]
fn a_pvc_for_one_pod_keeps_a_job_on_its_wide_worker_or_frees_a_narrow_one() {
    let mounted_on = |gpus: &[&'static str]| Job {
        pvcs: vec![Pvc {
            name: "data",
            affinity: None,
            access: Access::OnePod,
            mounts: gpus
                .iter()
                .map(|&gpu| Mount {
                    node: "0",
                    gpu: Some(gpu),
                })
                .collect(),
        }],
        ..wide(2)
    };
    let mut fleet = nodes(&[4]);
    add_worker(&mut fleet, 2..4, "a");
    add_worker(&mut fleet, 0..1, "a");
    assert_eq!(sets(&fleet, &[mounted_on(&["2", "3"])]), ["[2, 3]"]);
    fleet.jobs = vec![mounted_on(&["0"])];
    assert_eq!(removals(&fleet), [0]);
}

#[test]
fn work_is_preempted_only_if_that_frees_a_whole_set() {
    let urgent = |gpus| Job {
        priority: Priority::High,
        ..wide(gpus)
    };
    let mut fleet = nodes(&[4, 4]);
    for gpu in [0, 1, 2, 4, 5] {
        add_busy_worker(&mut fleet, gpu..gpu + 1, "b", Priority::Low);
    }
    occupy(&mut fleet, &[3, 7], "b");
    assert_eq!(sets(&fleet, &[urgent(4)]), ["waits"]);
    assert_eq!(sets(&fleet, &[urgent(3)]), ["[4, 5, 6]"]);

    let unmeasured = Job {
        namespace: "c",
        ..urgent(3)
    };
    let refusal = sets_with(&fleet, &[unmeasured], &with_heads(1, 8)).remove(0);
    assert!(refusal.contains("preempts nothing until"), "{refusal}");
}

#[test]
fn a_narrow_job_preempts_a_narrow_victim_first() {
    let mut fleet = nodes(&[3]);
    add_busy_worker(&mut fleet, 0..2, "b", Priority::Low);
    add_busy_worker(&mut fleet, 2..3, "b", Priority::Low);
    let urgent = Job {
        priority: Priority::High,
        ..wide(1)
    };
    assert_eq!(sets(&fleet, &vec![urgent; 3]), ["[2]", "[0]", "waits"]);
}
