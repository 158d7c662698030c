use serde_json::{Value, from_value, json};
use warmset_core::{ModelUri, Sizing};

use super::*;
use crate::backend::architecture::tests::llama_with;

struct Case {
    command: &'static str,
    config: Value,
    sizing: Sizing,
    devices: usize,
    usable_gib: Option<u64>,
}

impl Default for Case {
    /// A model of 15 GiB, with 128 KiB of KV cache for each token.
    fn default() -> Self {
        Self {
            command: "$(contextLength) $(gpus) $(cpuKvCacheGiB)",
            config: json!({}),
            sizing: Sizing::default(),
            devices: 1,
            usable_gib: Some(24),
        }
    }
}

impl Case {
    fn try_plan(&self) -> Result<Plan, Failure> {
        let runtime = json!({
            "image": "i", "command": [self.command], "workloads": [], "concurrency": 256,
            "footprint": {"overheadMiB": 3072},
        });
        let spec = ModelSpec {
            variant: "hf://a/b".parse::<ModelUri>().unwrap().into(),
            adapter: None,
            runtime: None,
            workload: None,
            sizing: self.sizing,
            revisions: None,
            evict: Vec::new(),
            max_resident_models: 1,
        };
        let planner = Planner {
            spec: &spec,
            serving: &from_value(json!({"name": "r", "spec": runtime})).unwrap(),
            architecture: llama_with(&self.config),
            file_bytes: 15 * GIB,
            devices: self.devices,
            usable_bytes: self.usable_gib.map(|gib| gib * GIB),
        };
        planner.plan()
    }

    fn plan(&self) -> Plan {
        self.try_plan().unwrap()
    }
}

#[test]
fn the_context_is_cut_to_half_of_what_the_gpus_have_left() {
    for (devices, usable_gib, tokens) in [
        (1, 80, 131_072),
        (1, 24, 20_480),
        (2, 24, 87_040),
        (1, 16, 1024),
    ] {
        let usable_gib = Some(usable_gib);
        let plan = Case {
            devices,
            usable_gib,
            ..Case::default()
        }
        .plan();
        assert_eq!(
            plan.context_length,
            Some(tokens),
            "{devices} of {usable_gib:?}"
        );
        let footprint = plan.footprint.unwrap();
        assert_eq!(
            (footprint.weight_bytes, footprint.kv_bytes_per_token),
            (15 * GIB, 128 << 10)
        );
        // Otherwise the operator would pin another length, and the server would be restarted.
        assert_eq!(footprint.rounded_context_length(tokens), tokens);
    }
}

#[test]
fn sliding_layers_count_only_up_to_their_window() {
    let mut layer_types = vec!["sliding_attention"; 30];
    layer_types.extend(["full_attention"; 2]);
    let config = json!({"layer_types": layer_types, "sliding_window": 1024});
    let plan = Case {
        config,
        usable_gib: Some(26),
        ..Case::default()
    }
    .plan();
    assert_eq!(plan.context_length, Some(131_072));
    let sliding_bytes = 30 * 4096 * (1024 + IN_FLIGHT_TOKENS) / 131_072;
    assert_eq!(
        plan.footprint.unwrap().kv_bytes_per_token,
        2 * 4096 + sliding_bytes
    );
}

#[test]
fn a_server_chooses_its_context_if_it_cannot_be_told_one_or_the_estimate_is_overruled() {
    let sizing = Sizing {
        gpu_memory_bytes: Some(10 * GIB),
        ..Sizing::default()
    };
    for case in [
        Case {
            command: "$(gpus)",
            ..Case::default()
        },
        Case {
            command: "$(contextLength)",
            ..Case::default()
        },
        Case {
            sizing,
            ..Case::default()
        },
    ] {
        let plan = case.plan();
        let footprint = plan.footprint.unwrap();
        assert_eq!(
            (plan.context_length, footprint.kv_bytes_per_token),
            (None, 0)
        );
        assert!(footprint.heads.is_some());
    }
}

#[test]
fn a_cpus_cache_holds_the_context_and_bounds_the_concurrency() {
    let on_cpu = |context_length| {
        let sizing = Sizing {
            context_length,
            ..Sizing::default()
        };
        let plan = Case {
            sizing,
            usable_gib: None,
            ..Case::default()
        }
        .plan();
        (
            plan.context_length,
            plan.cpu_kv_cache_bytes,
            plan.concurrency(None),
        )
    };
    assert_eq!(on_cpu(None), (Some(6656), Some(2 * GIB), 8));
    assert_eq!(on_cpu(Some(32_768)), (Some(32_768), Some(9 * GIB), 32));
    assert_eq!(Case::default().plan().cpu_kv_cache_bytes, None);
}

#[test]
fn a_hybrid_model_runs_only_as_many_requests_as_it_has_states_for() {
    let config = json!({
        "full_attention_interval": 4, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    let budget = Some(Budget {
        bytes: 21 * GIB,
        total_bytes: 24 * GIB,
        offload_bytes: 0,
    });
    // 3 GiB are left, and a state takes 48 MiB.
    assert_eq!(
        Case {
            config,
            ..Case::default()
        }
        .plan()
        .concurrency(budget),
        64
    );
    assert_eq!(Case::default().plan().concurrency(budget), 256);
}

#[test]
fn a_width_that_does_not_divide_the_heads_is_refused_with_those_that_do() {
    let refusal = Case {
        devices: 3,
        ..Case::default()
    }
    .try_plan()
    .err()
    .unwrap();
    assert!(
        refusal
            .message
            .contains("gpusPerWorker to one of 1, 2, 4, 8, 16"),
        "{refusal}"
    );
}
