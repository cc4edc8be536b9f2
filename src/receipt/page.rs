//! Receipts as a page to print.

use indicatif::HumanCount;
use maud::{DOCTYPE, Markup, html};

use super::{Receipt, Signature};
use crate::domain::counts::Totals;
use crate::domain::text::time;

pub const STYLE: &str = include_str!("page.css");

/// `style` is the element that brings `STYLE`.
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

fn counts(totals: &Totals) -> Markup {
    html! {
        @if totals.is_empty() { p { "Nothing." } } @else { table {
            tr { th { "Store" } th { "Resource" } th.number { "Count" } }
            @for (participant, counts) in totals.iter() { @for (resource, count) in counts.iter() {
                tr { td { (participant) } td { (resource) } td.number { (HumanCount(count)) } }
            } }
        } }
    }
}

fn article(receipt: &Receipt) -> Markup {
    html! { article {
        h1 { "Receipt of deletion: tenant " (receipt.tenant) }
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
        h2 { "Removed" }
        (counts(&receipt.removed))
        @if let Some(spared) = &receipt.spared {
            h2 { "Spared, because others use it too" }
            (counts(spared))
        }
        h2 { "Final counts" }
        table {
            tr { th { "Store" } th { "Kind" } th.number { "Resources counted" } th.number { "Left, other than retained" } }
            @for store in &receipt.stores {
                tr { td { (store.participant) } td { (store.kind) } td.number { (store.counted) } td.number { @if store.uncounted { "uncounted" } @else { (store.left) } } }
            }
        }
        h2 { "Retained" }
        @if receipt.retained.is_empty() { p { "Nothing." } } @else { table {
            tr { th { "Table" } th.number { "Rows" } th.number { "Objects" } th { "Why" } th { "Until" } }
            @for record in &receipt.retained { tr {
                td { (record.participant) "/" (record.resource) }
                td.number { (HumanCount(record.rows)) }
                td.number { (HumanCount(record.objects)) }
                td { (record.why) }
                td { (time(&record.until)) }
            } }
        } }
        @if let Some(until) = &receipt.saved_keys_until {
            p { "Any identifiers that the purge saved to find this data are kept until " (time(until)) ", to look for late writes." }
        }
        h2 { "Waived" }
        @if receipt.waived.is_empty() { p { "Nothing." } }
        @for waiver in &receipt.waived { p { (waiver.name()) " was left out by " (waiver.by) ": " (waiver.reason) } }
        h2 { "Not covered" }
        @if receipt.not_covered.is_empty() { p { "The configuration declares nothing. No purge reaches backups or logs." } }
        table { @for (what, fate) in &receipt.not_covered { tr { th { (what) } td { (fate) } } } }
        h2 { "Signature" }
        @match &receipt.signature {
            Signature::Unsigned => p { strong { "This receipt is unsigned." } },
            Signature::Ed25519 { public_key, value } => {
                table {
                    tr { th { "Ed25519 key" } td { code { (public_key) } } }
                    tr { th { "Signature" } td { code { (value) } } }
                }
                p { "It is the receipt's JSON that is signed. Check that with " code { "tenant-purge receipt --verify" } "." }
            }
        }
    } }
}
