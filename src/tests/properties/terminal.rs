//! Properties of the filter for text that is printed to a terminal.

use super::{awkward, for_seeds, one_of, text_of};
use crate::cli::output::printable;

#[test]
fn a_line_has_no_control_characters_and_is_otherwise_unchanged() {
    for_seeds(3000, |rng| {
        let line = awkward(rng, 12) + one_of(rng, &["", "://", "\r", "\u{9b}"]) + &awkward(rng, 12);
        let printed = printable(&line);
        assert!(!printed.contains(char::is_control), "{printed:?}");
        if !line.contains(char::is_control) && !line.contains('@') {
            assert_eq!(printed, line);
        }
    });
}

/// People forget to percent-encode passwords. Spaces are not tried, since a text with one is no longer a URL.
#[test]
fn no_part_of_a_password_in_a_url_is_shown() {
    let pieces = ["hunter2", "@", ":", "/", "?", "#", "%", "$", "é"];
    for_seeds(3000, |rng| {
        let password = format!("hunter2{}hunter2", text_of(rng, &pieces, 4));
        let url = format!("{}://app:{password}@db.example/app", one_of(rng, &["postgres", "amqps", "https"]));
        let printed = printable(&format!("{}{url} and {url}{}", awkward(rng, 4), awkward(rng, 1).replace('@', "")));
        assert!(!printed.contains("hunter2") && printed.matches("@db.example/app").count() == 2, "{printed}");
    });
}
