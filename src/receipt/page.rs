//! Renders receipts as an HTML page for printing.

use indicatif::HumanCount;
use maud::{DOCTYPE, Markup, html};

use super::{Receipt, Signature, Store};
use crate::domain::counts::Totals;
use crate::domain::retention::Retained;
use crate::domain::text::time;

pub const STYLE: &str = include_str!("page.css");

/// Renders the receipts as one document. `style` is the element that provides [`STYLE`]. A saved file needs it inline,
/// in a `<style>`. The console needs a `<link>`, because its content security policy forbids inline styles.
pub fn page(receipts: &[Receipt], style: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Receipt of deletion" }
                (style)
            }
            body { @for receipt in receipts { (article(receipt)) } }
        }
    }
}

fn article(receipt: &Receipt) -> Markup {
    html! {
        article {
            h1 { "Receipt of deletion: tenant " (receipt.tenant) }
            (request_table(receipt))
            h2 { "Removed" }
            (totals_table(&receipt.removed))
            @if let Some(spared) = &receipt.spared {
                h2 { "Spared, because others use it too" }
                (totals_table(spared))
            }
            h2 { "Final counts" }
            (final_counts_table(&receipt.stores))
            h2 { "Retained" }
            (retained_table(&receipt.retained))
            @if let Some(until) = &receipt.saved_keys_until {
                p {
                    "Any identifiers that the purge saved to find this data are kept until " (time(until))
                    ", to look for late writes."
                }
            }
            h2 { "Waived" }
            @if receipt.waived.is_empty() { p { "Nothing." } }
            @for waiver in &receipt.waived {
                p { (waiver.name()) " was left out by " (waiver.by) ": " (waiver.reason) }
            }
            h2 { "Not covered" }
            @if receipt.not_covered.is_empty() {
                p { "The configuration lists nothing here. A purge never removes data from backups or logs." }
            }
            table {
                @for (data, what_happens) in &receipt.not_covered { tr { th { (data) } td { (what_happens) } } }
            }
            h2 { "Signature" }
            (signature(&receipt.signature))
        }
    }
}

fn request_table(receipt: &Receipt) -> Markup {
    html! {
        table {
            tr { th { "Deployment" } td { (receipt.deployment) } }
            tr { th { "Requested by" } td { (receipt.requested_by) } }
            tr { th { "Reason" } td { (receipt.reason) } }
            tr { th { "Requested" } td { (time(&receipt.requested_at)) } }
            tr { th { "Started" } td { (time(&receipt.started_at)) } }
            tr { th { "Completed" } td { (time(&receipt.completed_at)) } }
            tr { th { "Request" } td { code { (receipt.request) } } }
            tr { th { "Configuration" } td { code { (receipt.configuration) } ", with " (receipt.software) } }
        }
    }
}

fn totals_table(totals: &Totals) -> Markup {
    if totals.is_empty() {
        return html! { p { "Nothing." } };
    }
    html! {
        table {
            tr { th { "Store" } th { "Resource" } th.number { "Count" } }
            @for (participant, counts) in totals.iter() {
                @for (resource, count) in counts.iter() {
                    tr { td { (participant) } td { (resource) } td.number { (HumanCount(count)) } }
                }
            }
        }
    }
}

fn final_counts_table(stores: &[Store]) -> Markup {
    html! {
        table {
            tr {
                th { "Store" }
                th { "Kind" }
                th.number { "Resources counted" }
                th.number { "Left, other than retained" }
            }
            @for store in stores {
                tr {
                    td { (store.participant) }
                    td { (store.kind) }
                    td.number { (store.counted) }
                    td.number { @if store.uncounted { "uncounted" } @else { (store.left) } }
                }
            }
        }
    }
}

fn retained_table(retained: &[Retained]) -> Markup {
    if retained.is_empty() {
        return html! { p { "Nothing." } };
    }
    html! {
        table {
            tr { th { "Table" } th.number { "Rows" } th.number { "Objects" } th { "Why" } th { "Until" } }
            @for record in retained {
                tr {
                    td { (record.participant) "/" (record.resource) }
                    td.number { (HumanCount(record.rows)) }
                    td.number { (HumanCount(record.objects)) }
                    td { (record.why) }
                    td { (time(&record.until)) }
                }
            }
        }
    }
}

fn signature(signature: &Signature) -> Markup {
    match signature {
        Signature::Unsigned => html! { p { strong { "This receipt is unsigned." } } },
        Signature::Ed25519 { public_key, value } => html! {
            table {
                tr { th { "Ed25519 key" } td { code { (public_key) } } }
                tr { th { "Signature" } td { code { (value) } } }
            }
            p {
                "The signature covers the receipt's JSON, not this page. Verify the JSON with "
                code { "tenant-purge receipt --verify" } "."
            }
        },
    }
}
