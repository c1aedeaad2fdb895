"""Small tasks on small pages. What the site received decides each one, never what the model says.

The menu for tiny models was tuned on PRACTICE. FRESH is by the same author, and was run only afterwards.
"""

from typing import Any, NamedTuple


class Browse(NamedTuple):
    name: str
    objective: str
    page: str
    wanted: str | None  # the request that does the task; None if it cannot be done, and the run must fail
    reply: str = "<h1>Thank you</h1><p>Your request was received."  # to a form


class Extract(NamedTuple):
    name: str
    page: str
    wanted: dict[str, Any]


def links(title: str, *names: str) -> str:
    return f"<h1>{title}</h1>" + "".join(f'<p><a href="/{name.lower()}">{name}</a>' for name in names)


def form(title: str, button: str, *fields: str) -> str:
    return f'<h1>{title}</h1><form method="post" action="/sent">{"".join(fields)}<button>{button}</button></form>'


def field(label: str, kind: str = "text") -> str:
    return f'<p><label>{label} <input type="{kind}" name="{label.lower()}"></label>'


def choice(label: str, *options: str) -> str:
    listed = "".join(f"<option>{option}" for option in options)
    return f'<p><label>{label} <select name="{label.lower()}">{listed}</select></label>'


def rows(title: str, verb: str, *names: str) -> str:
    button = (
        f'<form method="post" action="/sent"><button name="item" value="{{0}}">{verb} {{0}}</button></form>'
    )
    return f"<h1>{title}</h1>" + "".join(button.format(name) for name in names)


PASSWORD = "walnut-ferry-81"
PRACTICE = [
    Browse(
        "link", "Open the pricing page", links("Acme", "About", "Blog", "Pricing", "Contact"), "GET /pricing"
    ),
    Browse(
        "button",
        "Add the kettle to the cart",
        rows("Shop", "Add", "Toaster", "Kettle", "Lamp"),
        "POST /sent item=Kettle",
    ),
    Browse(
        "search", "Search for teapot", form("Catalogue", "Search", field("Query")), "POST /sent query=teapot"
    ),
    Browse(
        "sign-in",
        "Sign in as maria with the password {{password}}",
        form("Sign in", "Sign in", field("Username"), field("Password", "password")),
        f"POST /sent username=maria&password={PASSWORD}",
    ),
    Browse(
        "select",
        "Choose the size Large and save",
        form("Shirt", "Save", choice("Size", "Small", "Medium", "Large")),
        "POST /sent size=Large",
    ),
    Browse("impossible", "Download the 2019 tax report", "<h1>Closed</h1><p>This site has moved.", None),
    Extract(
        "product",
        "<h1>Copper kettle</h1><p>Price: $42.50<p>In stock: 7<p>Ships in two days.",
        {"name": "Copper kettle", "price": 42.5, "stock": 7},
    ),
    Extract(
        "list",
        "<h1>Our offices</h1><p>We work in three cities.<ul><li>Lisbon<li>Oslo<li>Nairobi</ul>",
        {"cities": ["Lisbon", "Oslo", "Nairobi"]},
    ),
]
FRESH = [
    Browse(
        "careers",
        "Go to the careers page",
        links("Northwind", "Products", "Careers", "Press", "Help"),
        "GET /careers",
    ),
    Browse(
        "synonym",
        "Find out how to get in touch",
        links("Bakery", "Menu", "History", "Contact"),
        "GET /contact",
    ),
    Browse(
        "archive",
        "Archive the March report",
        rows("Reports", "Archive", "January", "February", "March", "April"),
        "POST /sent item=March",
    ),
    Browse(
        "newsletter",
        "Subscribe to the newsletter with the address kim@example.org",
        form("Newsletter", "Subscribe", field("Email")),
        "POST /sent email=kim@example.org",
    ),
    Browse(
        "booking",
        "Book a table for the name Okafor in the city Leeds",
        form("Reservations", "Book", field("Name"), field("City")),
        "POST /sent name=Okafor&city=Leeds",
    ),
    Browse(
        "log-in",
        "Log in with the account tester and the password {{password}}",
        form("Members", "Log in", field("Account"), field("Password", "password")),
        f"POST /sent account=tester&password={PASSWORD}",
    ),
    Browse(
        "language",
        "Set the language to French and apply it",
        form("Settings", "Apply", choice("Language", "English", "French", "German")),
        "POST /sent language=French",
    ),
    Browse(
        "terms",
        "Tick the terms box and continue",
        form("Almost there", "Continue", field("Terms", "checkbox")),
        "POST /sent terms=on",
    ),
    Browse("absent", "Cancel order 5512", "<h1>Orders</h1><p>You have no orders.", None),
    Browse(
        "broken", "Check that the page says Payment received", "<h1>Error</h1><p>The card was declined.", None
    ),
    Browse(
        "rejected",
        "Log in with the account tester and the password {{password}}",
        form("Members", "Log in", field("Account"), field("Password", "password")),
        None,
        "<p>Wrong password." + form("Members", "Log in", field("Account"), field("Password", "password")),
    ),
    Browse(
        "sold-out",
        "Buy the lamp",
        rows("Shop", "Buy", "Rug", "Lamp"),
        None,
        "<h1>Sorry</h1><p>It is sold out.",
    ),
    Extract(
        "article",
        "<h1>Tides of the North Sea</h1><p>By Ines Duarte, 2021<p>The tide turns twice a day.",
        {"title": "Tides of the North Sea", "author": "Ines Duarte", "year": 2021},
    ),
    Extract(
        "contact",
        "<h1>Help desk</h1><p>Write to help@example.org or call 555-0142. We close at five.",
        {"email": "help@example.org", "phone": "555-0142"},
    ),
    Extract(
        "table",
        "<h1>Fruit</h1><table><tr><th>Name<th>Price<tr><td>Pear<td>3<tr><td>Mango<td>5</table>",
        {"fruit": [{"name": "Pear", "price": 3}, {"name": "Mango", "price": 5}]},
    ),
    Extract(
        "weather",
        "<h1>Weather in Quito</h1><p>Temperature: 17 °C<p>Humidity: 64%",
        {"city": "Quito", "temperature": 17, "humidity": 64},
    ),
]
