//! What Prometheus is told of a slot.

use warmset_core::Reason;
use warmset_telemetry::Monitored;

use super::{Rig, failed, gpu, missing};
use crate::discovery::Occupant;
use crate::metrics::Metrics;

fn scrape(rig: &Rig, metrics: &Metrics) -> String {
    let device = rig.state.device(0);
    metrics.set_slot(0, rig.state.status(0), device.ooms);
    metrics.metrics().replace('"', "")
}

#[test]
fn a_gpus_series_follow_it_without_the_api_server_and_go_with_it() {
    let (mut rig, metrics) = (Rig::warm(gpu("GPU-a")), Metrics::new("n".to_owned(), 0));
    let assert_shows = |rig: &Rig, series: &str| {
        let page = scrape(rig, &metrics);
        assert!(
            page.contains(&format!("\nwarmset_gpu_{series}\n")),
            "{page}"
        );
    };
    assert_shows(&rig, "state{node=n,gpu=n.0,state=Idle,reason=} 1");
    assert_shows(&rig, "resident_models{node=n,gpu=n.0,tier=Gpu} 1");
    assert_shows(&rig, "ooms_total{node=n,gpu=n.0} 0");

    rig.create_task("team", "task");
    rig.step();
    rig.api_is_down = true;
    for _repeat in 0..2 {
        rig.report("task", failed(Reason::CudaOutOfMemory));
        assert_shows(&rig, "ooms_total{node=n,gpu=n.0} 1");
    }
    rig.find(missing());
    let state = "state{node=n,gpu=n.0,state=Unhealthy,reason=DeviceMissing} 1";
    assert_shows(&rig, state);
    assert!(!scrape(&rig, &metrics).contains("Idle"));

    rig.find(Occupant::Unused);
    assert!(!scrape(&rig, &metrics).contains("n.0"));
}
