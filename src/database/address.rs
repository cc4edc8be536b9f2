//! The address by which a database is told from a copy of it.

use sqlx::postgres::PgConnectOptions;

/// Parts of the names of PostgreSQL's own settings. A proxy may choose a server by any option other than these.
const PLAIN_SETTINGS: [&str; 16] = [
    "_cost",
    "_mem",
    "_timeout",
    "application_name",
    "client_",
    "default_",
    "enable_",
    "jit",
    "log_",
    "max_",
    "role",
    "row_security",
    "search_path",
    "style",
    "synchronous_commit",
    "timezone",
];

/// Host, port and name, and then whatever a proxy at that host may choose a server by. Holds no secret.
pub fn of(options: &PgConnectOptions) -> String {
    let host = options.get_socket().map_or(options.get_host().to_lowercase(), |path| path.display().to_string());
    let name = options.get_database().unwrap_or(options.get_username());
    let address = format!("{host}:{}/{name}", options.get_port());
    let by_options = options.get_options().unwrap_or_default().split_whitespace().filter_map(routing_option);
    let route: Vec<&str> = routing_suffix(options.get_username()).into_iter().chain(by_options).collect();
    if route.is_empty() { address } else { format!("{address} via {}", route.join(" ")) }
}

/// Poolers name the server after the role: `role.project`, `role@server` or `role|branch`. The role itself is left
/// out, since each operator may have their own.
fn routing_suffix(user: &str) -> Option<&str> {
    ['@', '|', '.'].into_iter().find_map(|separator| Some(user.rsplit_once(separator)?.1))
}

/// One word of `options`, such as `endpoint=ep-1` or `--statement_timeout=0`, unless it is a plain setting.
fn routing_option(word: &str) -> Option<&str> {
    let option = word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(word);
    let name = option.split_once('=')?.0.to_lowercase().replace('-', "_");
    (!PLAIN_SETTINGS.iter().any(|part| name.contains(part))).then_some(option)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_route_is_part_of_the_address_and_a_role_or_a_plain_setting_is_not() {
        for (user, query, route) in [
            ("jane", "", ""),
            ("jane", "?options=-c%20statement_timeout%3D5s%20-csearch_path%3Dapp", ""),
            ("jane", "?options=-c%20client_min_messages%3Dwarning", ""),
            ("postgres.abcd", "", " via abcd"),
            ("jane.doe%40server", "", " via server"),
            ("jane", "?options=endpoint%3Dep-1", " via endpoint=ep-1"),
            ("jane", "?options=-c%20reference%3Dabcd", " via reference=abcd"),
        ] {
            let options = format!("postgres://{user}:secret@Pooler:6543/app{query}").parse().unwrap();
            assert_eq!(super::of(&options), format!("pooler:6543/app{route}"));
        }
    }
}
