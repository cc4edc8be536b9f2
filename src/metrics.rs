//! Prometheus metrics. None has a tenant as a label: that would leak keys, and never stop growing.

use std::sync::LazyLock;

use prometheus::{
    HistogramVec, IntCounter, IntCounterVec, register_histogram_vec, register_int_counter, register_int_counter_vec,
};

pub struct Metrics {
    pub removed: IntCounterVec,
    pub step_seconds: HistogramVec,
    pub messages: IntCounterVec,
    pub purges: IntCounterVec,
    pub retries: IntCounter,
    pub revivals: IntCounter,
    pub dead_letters: IntCounter,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("metric names are valid and distinct"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        removed: register_int_counter_vec!(
            "tenant_purge_removed_total",
            "Rows and objects removed.",
            &["participant"]
        )?,
        step_seconds: register_histogram_vec!("tenant_purge_step_seconds", "Time for one message's work.", &["step"])?,
        messages: register_int_counter_vec!("tenant_purge_messages_total", "Messages received.", &["outcome"])?,
        purges: register_int_counter_vec!(
            "tenant_purge_purges_total",
            "Purges started, completed and failed.",
            &["event"]
        )?,
        retries: register_int_counter!("tenant_purge_retries_total", "Passing faults that were retried.")?,
        revivals: register_int_counter!("tenant_purge_revivals_total", "Overdue lanes that were queued again.")?,
        dead_letters: register_int_counter!("tenant_purge_dead_letters_total", "Dead letters stored.")?,
    })
}

pub fn render() -> String {
    LazyLock::force(&METRICS);
    prometheus::TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}
