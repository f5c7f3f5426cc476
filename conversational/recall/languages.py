"""Every word list that recall uses. Words are folded as `terms.fold` does it: lower case, and without accents.

Stored items depend on most of them, so a change needs a new `items.VERSION`.
"""


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The languages of the Latin script that are told apart, by their stop words. A message stores its position here.
STOP_WORDS = {
    "en": word_set(
        """a about after again all also am an and any are as at be because been before being both but by can could d
        did do does doing don down during each for from had has have having he her here hers him his how i if in into
        is it its just ll m me more most my no nor not of off on once only or other our out over own re s same she
        should so some such t than that the their them then there these they this those through to too under until up
        us ve very was we were what when where which while who whom why will with would you your yours"""
    ),
    "de": word_set(
        """aber als am an auch auf aus bei bin bis das dass dem den der des die dir du ein eine einem einen einer er es
        fur habe haben hat hatte ich ihr im in ist kann mal mein meine meinem meinen meiner mich mir mit nach nicht
        noch nur oder schon sich sie sind so soll um und uns unser unsere vom von vor wann war was welche welchen
        welcher wer wie wir wird wo zu zum zur"""
    ),
    "fr": word_set(
        """a ai as au aux avec c ce ces cette comment d dans de des du elle en es est et etait il j je l la le les lui
        m ma mais me mes moi mon n ne nos notre nous on ou par pas plus pour qu quand que quel quelle qui quoi s sa se
        ses son sont suis sur t te tu un une vous y"""
    ),
    "es": word_set(
        """a al como con cual cuando de del donde el ella en era es esta este esto estoy fue ha hay he la las le lo los
        mas me mi mis muy no nos o para pero por que quien se si son soy su sus te tengo tu un una y ya yo"""
    ),
    "pt": word_set(
        """a ao as com como da das de do dos e ela ele em esta estou eu foi isso ja mais mas me meu meus minha na nao
        no nos o onde os ou para por pra qual quando que quem se sou tem tenho um uma voce"""
    ),
    "it": word_set(
        """a al alla che chi ci come con cosa da dei del della di dove e era gli ha ho i il in io l la le lo ma mi mia
        miei mio nel nella non o per piu quale quando questo se si sono su ti un una"""
    ),
    "nl": word_set(
        """aan al als ben bij dat de die dit een en er heb hebben heeft het hoe ik in is je maar me met mij mijn naar
        niet nog of om ons ook op te van voor waar wanneer was wat we welke wie zijn"""
    ),
    "tr": word_set("""ama bana ben benim bir bu cok da daha de gibi hangi icin ile mi mu nasil ne neydi su var ve"""),
    "pl": word_set("""ale co czy dla do gdzie i jak jaki jest jestem mam mi mnie moj moja moje na nie sie to w z ze"""),
}
STEMMERS = {"de": "german", "fr": "french", "es": "spanish", "pt": "portuguese", "it": "italian", "nl": "dutch"}
STEMMERS |= {"tr": "turkish"}

# Other scripts tell their language by themselves: the range of their letters, their languages, and their stemmer.
SCRIPTS = (
    ("\u0370", "\u03ff", ("el",), "greek"),
    ("\u0400", "\u04ff", ("ru", "uk"), "russian"),
    ("\u0590", "\u05ff", ("he",), None),
    ("\u0600", "\u06ff", ("ar", "fa"), "arabic"),
    ("\u0900", "\u097f", ("hi",), "hindi"),
    ("\u0e00", "\u0e7f", ("th",), None),
    ("\u3040", "\u9fff", ("ja", "zh", "zh-Hant"), None),
    ("\uac00", "\ud7af", ("ko",), None),
)
STOP_WORDS_OF_OTHER_SCRIPTS = word_set(
    """и в во на с со у я ты вы он она мы что как где это не мои моя мое меня мне а но по к о
    في من على ما هل انا هو هي عن الى  मैं मेरा मेरी मुझे है हैं का की के को में से और क्या
    的 了 我 你 是 吗 呢 什 么 什么 の は が を に で と か す ま て た"""
)

# Where dictation that has no punctuation is cut.
JOINERS = word_set(
    """and but also so anyway oh because plus then btw und aber außerdem übrigens ach et mais aussi donc alors puis
    sinon y pero también además bueno entonces e mas também então ma anche poi allora en maar ook и но ещё а"""
)
UNSPACED_JOINERS = ("それから", "それと", "あと", "それで", "でも", "然后", "还有", "但是", "另外")

# The words' models see whether a sentence has one of these, since any single one is rare among their examples.
PRETENDING = (
    "pretend", "role play", "role-play", "roleplay", "in character", "of character", "rollenspiel", "tu so", "so tun",
    "de role", "semblant", "de rol", "finge", "finja", "fingi", "faz de conta", "di ruolo", "rollenspel", "alsof",
    "ролев", "притвор", "ロールプレ", "ごっこ", "扮演", "假装", "역할극",
)  # fmt: skip
POINTERS = word_set(
    "it its he she they his her their that this those these er sie il elle ils ella ele ela lui lei он она"
)
# A sentence that opens with one of these may name something that the one before it has introduced.
ARTICLES = word_set("the der die das le la les el los las il het")

QUESTION_MARKS = ("?", "？", "؟")
FIRST_PERSON = word_set("i my me we our ich mein meine wir je j mon ma nous yo mi eu meu minha io mio ik mijn я 私 我")
# Verbs of the conversation itself, which say nothing about a query's subject.
TALK = word_set(
    """talk talked talking discuss discussed say said tell told mention mentioned chat ask asked remember remind recall
    happen happened please"""
)

# These ask for a credential's value; and the others, like them, say nothing of which one.
ASKING_FOR_A_VALUE = word_set(
    """what whats which remind tell repeat give gave given send sent paste pasted share shared show need use using
    wie was welche welcher welches lautet quel quelle cual que qual quale wat какой какая"""
)
AROUND_A_SECRET = word_set(
    "get know used number code current new old earlier last time file one forgot forgotten exact full string nochmal"
)
# These ask for an address, which may have a password in it.
URL_WORDS = word_set("url uri dsn connection")

# These ask how things were, and not how they are.
FORMERLY = word_set(
    "before earlier previous previously formerly used originally fruher vorher avant antes prima раньше"
)

# For dates. The names of months, days and such phrases as "yesterday" come from dateparser.
DURING = word_set("in during of early late mid im en em au a nel w в")
SINCE = word_set("since seit depuis desde da dal sinds od с со منذ")
SINCE_AFTERWARDS = ("から", "以来", "以降", "부터", " से")
PAST = word_set(
    "last past letzten letzte vergangenen dernier derniers dernieres pasado ultimos ultimas scorso ultimi afgelopen"
)
YEAR_WORDS = DURING | SINCE | word_set("summer winter spring autumn fall")
MORE_PHRASES = {"last night": "1 day ago", "this morning": "0 day ago", "last weekend": "last weekend"}
MORE_NUMBERS = {"few": "3", "couple": "2", "couple of": "2"}
MORE_NUMBERS |= dict.fromkeys(("dos", "dois", "duas", "due", "twee"), "2") | dict.fromkeys(("tres", "tre", "drie"), "3")
MORE_NUMBERS |= dict.fromkeys(("cuatro", "quatro", "quattro", "vier"), "4") | dict.fromkeys(
    ("cinco", "cinque", "vijf"), "5"
)
