use warmset_core::{Failure, Footprint, Reason, Sizing};
use warmset_engine::DeviceMemory;

use super::demand::PROCESS_BYTES;
use super::host_memory::Source;
use super::*;

const MIB: u64 = 1 << 20;

/// Qwen3.5 in `Q4_K_M`: its file's bytes, its hidden size, and aprender-serve's peak in KiB.
const MEASURED: [(u64, u64, u64); 5] = [
    (532_517_120, 1024, 1_031_204),
    (1_280_835_840, 2048, 2_170_920),
    (2_740_937_888, 2560, 3_796_724),
    (5_680_522_464, 4096, 7_019_736),
    (16_740_812_704, 5120, 18_167_088),
];

/// A model with no KV cache or workspace.
fn built_from(file_bytes: u64, hidden: u64) -> Demand {
    Demand::new(
        warmset_engine::Footprint {
            host_file_bytes: file_bytes,
            host_embedding_bytes: 248_320 * hidden * 4,
            max_context_length: 1,
            max_sequences: 1,
            ..Default::default()
        },
        0,
    )
}

/// 1,000 MiB of weights, and 1 MiB of KV cache for each 8 tokens.
fn model(context_bytes: u64) -> Demand {
    let footprint = warmset_engine::Footprint {
        weight_bytes: 1000 * MIB,
        workspace_bytes: 100 * MIB,
        kv_bytes_per_token: MIB / 8,
        max_context_length: 8192,
        usual_kv_tokens: 32_768,
        max_sequences: 48,
        ..Default::default()
    };
    Demand::new(footprint, context_bytes)
}

fn host(bytes: u64) -> Supply {
    let source = Source::Available;
    Supply {
        gpu: None,
        host: Some(HostMemory { bytes, source }),
        held: Held::default(),
    }
}

/// An 8 GiB GPU, of which the context has taken 300 MiB.
fn gpu(free_bytes: u64) -> Supply {
    let gpu = DeviceMemory {
        free_bytes,
        total_bytes: 8192 * MIB,
        context_bytes: 300 * MIB,
        is_unified: false,
    };
    Supply {
        gpu: Some(gpu),
        ..host(4096 * MIB)
    }
}

fn admit(demand: &Demand, supply: Supply) -> Result<(u64, u64), Failure> {
    let capacity = Verdict::new(demand, supply).admit()?;
    Ok((capacity.context_length, capacity.kv_tokens))
}

#[test]
fn each_need_is_over_110_percent_of_its_measured_peak() {
    for (file_bytes, hidden, peak_kib) in MEASURED {
        let need = Verdict::new(&built_from(file_bytes, hidden), host(0)).host_need_bytes();
        assert!(need * 100 > peak_kib * 1024 * 110, "{file_bytes}: {need}");
    }
    let need = Verdict::new(&built_from(532_517_120, 1024), host(0)).host_need_bytes();
    assert_eq!(need, 585_768_832 + 610_271_232);
}

#[test]
fn with_3910_mib_two_pass_and_the_third_shows_its_arithmetic() {
    let verdicts =
        MEASURED.map(|(file, hidden, _)| admit(&built_from(file, hidden), host(3910 * MIB)));
    let passed = verdicts.each_ref().map(Result::is_ok);
    assert_eq!(passed, [true, true, false, false, false]);

    let refusal = verdicts[2].clone().unwrap_err();
    assert_eq!(refusal.reason, Reason::HostOutOfMemory);
    for term in [
        "needs 4330 MiB",
        "2875 MiB for 110% of its files",
        "1455 MiB for 60% of its embedding",
        "may take 3519 MiB (90% of 3910 MiB available",
    ] {
        assert!(refusal.message.contains(term), "{refusal}");
    }
}

#[test]
fn a_model_that_is_refused_fits_the_limit_that_the_worker_asks_for() {
    let demand = built_from(900 * MIB + 1, 0);
    let limited_to = |limit_bytes| Supply {
        host: Some(HostMemory {
            bytes: limit_bytes - 30 * MIB,
            source: Source::Cgroup { limit_bytes },
        }),
        ..host(0)
    };
    let refused = Verdict::new(&demand, limited_to(200 * MIB));
    let limit_bytes = refused.supply.limit_for(refused.host_need_bytes()).unwrap();
    assert!(admit(&demand, limited_to(limit_bytes)).is_ok());
    assert!(admit(&demand, limited_to(limit_bytes - MIB)).is_err());
    assert_eq!(host(200 * MIB).limit_for(refused.host_need_bytes()), None);
}

#[test]
fn a_need_of_990_mib_passes_at_1100_and_fails_at_one_byte_less() {
    let demand = built_from(900 * MIB, 0);
    assert!(admit(&demand, host(1100 * MIB)).is_ok());
    assert!(admit(&demand, host(1100 * MIB - 1)).is_err());
}

#[test]
fn unknown_memory_refuses_and_absurd_sizes_do_not_wrap() {
    for mut supply in [host(0), gpu(8000 * MIB)] {
        supply.host = None;
        let refusal = admit(&built_from(1, 0), supply).unwrap_err();
        assert!(refusal.message.contains("cannot be read"), "{refusal}");
    }
    assert!(admit(&built_from(u64::MAX, 1 << 20), host(u64::MAX)).is_err());
}

#[test]
fn a_gpus_cache_and_then_its_context_are_cut_to_what_is_free() {
    let with = |free_mib| admit(&model(300 * MIB), gpu(free_mib * MIB));
    assert_eq!(with(7000), Ok((8192, 32_768)));
    assert_eq!(with(1100 + 2304), Ok((8192, 16_384)));
    assert_eq!(with(1100 + 288), Ok((1792, 2048)));
    assert_eq!(with(1100 + 144), Ok((1024, 1024)));

    let refusal = with(1100 + 143).unwrap_err();
    assert_eq!(refusal.reason, Reason::InsufficientGpuMemory);
    for term in [
        "1544 MiB (weights 1000 MiB + KV cache 144 MiB for 1024 tokens + workspace 100 MiB + CUDA \
         context 300 MiB)",
        "may take 1543 MiB (the GPU's 8192 MiB less 6649 MiB that other processes",
    ] {
        assert!(refusal.message.contains(term), "{refusal}");
    }
}

#[test]
fn on_the_cpu_the_cache_and_the_workspace_come_on_top() {
    let with = |allowed_mib: u64| {
        let bytes = (allowed_mib * MIB + PROCESS_BYTES) * 10;
        admit(&model(0), host(bytes.div_ceil(9)))
    };
    assert_eq!(with(100 + 256), Ok((1792, 2048)));
    assert!(with(100 + 127).is_err());
}

#[test]
fn what_eviction_would_free_counts_as_free() {
    let held = Held {
        gpu_bytes: 2000 * MIB,
        host_bytes: 1100 * MIB,
    };
    assert!(admit(&model(300 * MIB), Supply { held, ..gpu(0) }).is_ok());
    assert!(admit(&built_from(900 * MIB, 0), Supply { held, ..host(0) }).is_ok());
}

#[test]
fn a_stated_context_is_never_cut_and_stated_memory_overrides_the_sum() {
    let with = |context_length, gpu_memory_bytes, free_mib| {
        let demand = model(300 * MIB).sized(Sizing {
            context_length,
            gpu_memory_bytes,
        });
        admit(&demand, gpu(free_mib * MIB)).map_err(|refusal| refusal.reason)
    };
    let too_small = Err(Reason::InsufficientGpuMemory);
    assert_eq!(with(Some(64), None, 7000), Ok((64, 64 * 48)));
    assert_eq!(with(Some(64), None, 1109), Ok((64, 64)));
    assert_eq!(with(Some(4096), None, 1100 + 288), too_small);
    assert_eq!(with(Some(8193), None, 7000), Err(Reason::InvalidRequest));
    assert_eq!(with(None, Some(7301 * MIB), 7000), too_small);
    assert_eq!(with(None, Some(MIB), 500), Ok((1024, 1024)));
}

/// A server with 500 MiB of overhead, for a job that states a context length.
fn server(weight_mib: u64, may_offload: bool) -> Demand {
    let mut footprint = Footprint {
        weight_bytes: weight_mib * MIB,
        workspace_bytes: 500 * MIB,
        ..Footprint::default()
    };
    footprint.sizing.context_length = Some(64);
    Demand::external(Some(footprint), may_offload)
}

#[test]
fn a_server_gets_90_percent_of_its_gpu_or_its_need_and_may_offload_half_of_the_hosts_memory() {
    // 1,000 MiB are usable.
    let budget = |demand| {
        let verdict = Verdict::new(&demand, gpu(700 * MIB));
        let budget = verdict.admit().ok().and(verdict.budget())?;
        Some((budget.bytes / MIB, budget.offload_bytes / MIB))
    };
    assert_eq!(budget(Demand::external(None, false)), Some((900, 0)));
    assert_eq!(budget(server(100, false)), Some((900, 0)));
    assert_eq!(budget(server(450, false)), Some((950, 0)));
    assert_eq!(budget(server(501, false)), None);
    assert_eq!(budget(server(2448, true)), Some((900, 2048)));
    assert_eq!(budget(server(2449, true)), None);
}

#[test]
fn a_server_cannot_offload_from_unified_memory() {
    let mut supply = gpu(700 * MIB);
    supply.gpu.as_mut().unwrap().is_unified = true;
    assert!(admit(&server(500, true), supply.clone()).is_ok());
    let refusal = admit(&server(501, true), supply).unwrap_err();
    assert_eq!(refusal.reason, Reason::InsufficientGpuMemory);
}

#[test]
fn a_server_on_the_cpu_needs_memory_for_its_weights() {
    assert!(admit(&server(900, false), host(1000 * MIB)).is_ok());
    let refusal = admit(&server(901, false), host(1000 * MIB)).unwrap_err();
    assert_eq!(refusal.reason, Reason::HostOutOfMemory);
    assert!(
        refusal.message.contains("901 MiB (its weights)"),
        "{refusal}"
    );
}

#[test]
fn a_server_that_exceeds_its_pod_is_told_a_limit_that_holds_it() {
    let memory = ServerMemory {
        own: 3000 * MIB,
        weights: 500 * MIB,
        kv_cache: 1000 * MIB,
    };
    let demand = server(1, false).with_host_memory(Some(memory));
    // The worker itself has taken 100 MiB.
    let in_pod = |limit_bytes| {
        let (bytes, source) = (limit_bytes - 100 * MIB, Source::Cgroup { limit_bytes });
        let host = Some(HostMemory { bytes, source });
        Verdict::new(
            &demand,
            Supply {
                host,
                gpu: None,
                held: Held::default(),
            },
        )
    };
    let refused = in_pod(4096 * MIB);
    assert_eq!(refused.admit().unwrap_err().reason, Reason::HostOutOfMemory);
    assert_eq!(
        refused.supply.limit_for(refused.host_need_bytes()),
        Some(5100 * MIB)
    );
    assert!(in_pod(5100 * MIB).admit().is_ok());
}

#[test]
fn a_wide_server_needs_its_share_of_the_weights_and_all_of_its_overhead_on_each_gpu() {
    let fits = |gpus| admit(&server(2000, false).split_across(gpus), gpu(700 * MIB)).is_ok();
    assert_eq!([2, 4].map(fits), [false, true]);
}
