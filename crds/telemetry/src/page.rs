//! The answer to one scrape.

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

pub type Labels = Vec<(&'static str, String)>;

/// It is made afresh for each scrape, so the series of a thing go when the thing does.
pub struct Page(Registry);

impl Page {
    pub fn new(component: &str) -> Self {
        let mut page = Self(Registry::with_prefix("warmset"));
        let labels = vec![
            ("component", component.to_owned()),
            ("version", env!("CARGO_PKG_VERSION").to_owned()),
        ];
        page.gauges("build_info", "The program's release", [(labels, 1)]);
        page
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(signed(value)));
    }

    /// Values with the same labels are added up.
    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).inc_by(signed(value));
        }
        self.0.register(name, help, family);
    }

    /// The name is given without its `_total`.
    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    /// In the `OpenMetrics` text format, along with metrics that outlast a scrape.
    pub fn finish(self, lasting: Option<&Registry>) -> String {
        let mut text = String::new();
        let mut registries = [&self.0].into_iter().chain(lasting);
        let encoded = registries.try_for_each(|registry| encode_registry(&mut text, registry));
        // A string takes any text.
        encoded.and_then(|()| encode_eof(&mut text)).ok();
        text
    }
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
