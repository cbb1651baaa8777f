"""The songs and products on offer in every task."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import product as combinations
from random import Random

from forkgym_envs.appworld.starter.rows import add

ARTISTS = {
    "folk": ("The Lantern Keepers", "Wren Halloway"),
    "jazz": ("Odile Marsh Trio", "Five Past Blue"),
    "rock": ("Gravel Parade", "The Static Hours"),
    "electronic": ("Nullwave", "Circuit Orchard"),
    "soul": ("Della Fontaine", "The Velvet Ledger"),
}
SONGS_PER_ARTIST = 9
TITLE_WORDS = (
    ("Amber", "Borrowed", "Crooked", "Distant", "Hollow", "Paper", "Restless", "Salt", "Slow",
     "Tin", "Winter"),
    ("Avenue", "Compass", "Ferry", "Garden", "Harbour", "Letters", "Morning", "Signal", "Thunder",
     "Waltz"),
)  # fmt: skip

PRODUCT_TYPES = (
    "backpack", "desk lamp", "frying pan", "kettle", "picture frame", "umbrella", "water bottle",
    "yoga mat",
)  # fmt: skip
BRANDS = ("Ardent", "Brightwell", "Corvid", "Dunmore", "Elmstead", "Fennick", "Galeway", "Hollis")
SELLERS = ("Northgate Goods", "Pinecone Supply", "Harbourside Trading")


@dataclass(frozen=True)
class Song:
    id: int
    title: str
    artist: str
    genre: str
    seconds: int


@dataclass(frozen=True)
class Product:
    id: int
    type: str
    price: float
    rating: float


def add_songs(rng: Random) -> list[Song]:
    """Give each artist one album of songs whose titles share words, so a search finds several."""
    titles = [" ".join(words) for words in combinations(*TITLE_WORDS)]
    rng.shuffle(titles)
    songs = []
    for genre, artist in [(genre, name) for genre, names in ARTISTS.items() for name in names]:
        release = {
            "genre": genre,
            "artist_ids": [add("spotify.Artist", name=artist, genre=genre)],
            "release_date": datetime(2012, 1, 1) + timedelta(days=rng.randrange(3000)),
        }
        album = add("spotify.Album", title=f"{titles[-1]} Sessions", **release)
        for _ in range(SONGS_PER_ARTIST):
            title, seconds = titles.pop(), rng.randrange(130, 420)
            song = add(
                "spotify.Song",
                title=title,
                album_id=album,
                duration=seconds,
                play_count=rng.randrange(1000),
                **release,
            )
            songs.append(Song(song, title, artist, genre, seconds))
    return songs


def add_products(rng: Random) -> list[Product]:
    """Offer each type of product from each brand.

    Prices and ratings are laid out on a grid, so whatever the seed, some products fall on each
    side of a middling price and a middling rating.
    """
    add("amazon.Deliverer", name="UPS")
    sellers = [add("amazon.Seller", name=name, rating=4.0) for name in SELLERS]
    grid = list(combinations(range(10, 90, 10), (3.1, 3.4, 3.7, 3.9, 4.1, 4.3, 4.6, 4.9)))
    rng.shuffle(grid)
    products = []
    for (kind, brand), (floor, rating) in zip(
        combinations(PRODUCT_TYPES, BRANDS), grid, strict=True
    ):
        price = round(floor + rng.randrange(1, 1000) / 100, 2)
        product = add(
            "amazon.Product",
            product_type=kind,
            name=f"{brand} {kind.title()}",
            description=f"An everyday {kind} made by {brand}.",
            seller_id=rng.choice(sellers),
            seller_rating=4.0,
            price=price,
            rating=rating,
            delivery_days=rng.randint(1, 6),
            inventory_quantity=rng.randint(10, 60),
            **{size: float(rng.randint(1, 9)) for size in ("weight", "length", "width", "height")},
        )
        products.append(Product(product, kind, price, rating))
    return products
